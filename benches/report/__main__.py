"""Turn a results file into the charts and tables that the docs include.

They are written beside it: a chart as NAME.svg, a table as NAME.txt.
"""

import argparse
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib

from benches.harness.section import Row
from benches.report.charts import CHARTS, by_centre
from benches.report.tables import COLUMNS, Column, rst_table

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "svg.hashsalt": "portakern",  # so that the same results give the same file
}
_SLOWEST_SHOWN = 10

_SWEEP_SUMMARY = [
    Column("Around", 0, lambda row: row["name"]),
    Column("Points", 0, lambda row: str(len(row["ratios"]))),
    Column("Under the target", 0, lambda row: str(row["missed"])),
    Column("Lowest", 0, lambda row: f"{row['ratios'][0]:.2f}x"),
    Column("Median", 0, lambda row: f"{statistics.median(row['ratios']):.2f}x"),
    Column("Highest", 0, lambda row: f"{row['ratios'][-1]:.2f}x"),
]


def texts(results: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each file's name and its reStructuredText."""
    yield "machine", _machine(results["machine"])
    for section in results.keys() & COLUMNS.keys() - {"sweep"}:
        yield section, rst_table(COLUMNS[section], results[section])
    if "sweep" in results:
        yield "sweep", rst_table(_SWEEP_SUMMARY, _summarise(results["sweep"]))
        slowest = sorted(results["sweep"], key=lambda row: row["speedup"])
        yield "sweep_slowest", rst_table(COLUMNS["sweep"], slowest[:_SLOWEST_SHOWN])


def _machine(about: dict[str, Any]) -> str:
    versions = ", ".join(" ".join(pair) for pair in about["versions"].items())
    return (
        f":Machine: {about['cpu']}, {about['threads']} threads, {about['system']}\n"
        f":Back end: {about['backend']}\n"
        f":Versions: {versions}\n"
    )


def _summarise(rows: Sequence[Row]) -> list[Row]:
    return [
        {
            "name": centre,
            "ratios": [point["speedup"] for point in points],
            "missed": sum(point["speedup"] < point["target"] for point in points),
        }
        for centre, points in by_centre(rows).items()
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benches.report", description=__doc__)
    parser.add_argument(
        "results", nargs="?", type=Path, default="docs/results/cpu.json"
    )
    parser.add_argument("--format", default="svg", choices=("svg", "png"))
    options = parser.parse_args(argv)
    if not options.results.is_file():
        parser.error(f"first run: python -m benches -s all --json {options.results}")
    results, folder = json.loads(options.results.read_text()), options.results.parent

    for name, text in texts(results):
        (folder / f"{name}.txt").write_text(text, encoding="utf-8")
    with matplotlib.rc_context(_STYLE):
        for name, (section, draw) in CHARTS.items():
            if section in results:
                path = folder / f"{name}.{options.format}"
                draw(results[section]).savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main()
