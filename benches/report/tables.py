"""Each section's table, for the terminal and for the docs alike."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from benches.harness.section import Row
from benches.harness.timing import format_seconds
from benches.sections.startup import FIRST_TARGET, LATER_TARGET


class Column(NamedTuple):
    title: str
    width: int  # in the terminal, where rows are printed as they arrive
    cell: Callable[[Row], str]


def _seconds(field: str) -> Callable[[Row], str]:
    return lambda row: format_seconds(row[field]) if field in row else ""


def _megabytes(field: str) -> Callable[[Row], str]:
    return lambda row: f"{row[field] / 1e6:.1f} MB"


def _timing(median: float, spread: float) -> str:
    return f"{format_seconds(median)} ±{spread / 2:.0%}"


def _verdict(target: str, met: bool) -> str:
    return target if met else f"{target}, missed"


def _peer_time(row: Row) -> str:
    return _timing(**row["peers"][row["fastest_peer"]]) if row["peers"] else ""


def _speed_target(row: Row) -> str:
    if row["target"] is None:
        return ""
    target = f"{row['target']:g}x"
    met = row["speedup"] is None or row["speedup"] >= row["target"]
    if share := row.get("share_target"):
        word, rule = ("or", any) if row["share_suffices"] else ("and", all)
        target += f" {word} {share:.0%} of a {row['limit']}"
        met = rule([met, row["share"] >= share])
    return _verdict(target, met)


def _share(row: Row) -> str:
    unit = "GFLOP/s" if row["limit"] == "FMA" else f"GB/s {row['limit']}"
    return f"{row['share']:.0%} of {row['peak'] / 1e9:.0f} {unit}"


def _startup_target(row: Row) -> str:
    if "loaded" in row:
        return _verdict("no compiler or framework", not row["loaded"])
    met = row["first"] <= FIRST_TARGET and row["later"] <= LATER_TARGET
    return _verdict(f"{FIRST_TARGET:g} s and {LATER_TARGET:g} s", met)


def _losses(side: str, row: Row) -> str:
    return "{:.3f} to {:.3f}".format(*row["losses"][side])


def _memory_target(row: Row) -> str:
    if row["target"] is None:
        return ""
    return _verdict(f"{row['target'] / 1e6:g} MB", row["extra"] <= row["target"])


def _ratio_limit(row: Row) -> str:
    return _verdict(f"{row['target']:g}x", row["ratio"] <= row["target"])


def _agreement_target(row: Row) -> str:
    return _verdict(f"{row['target']:.1%}", row["same_keys"] > row["target"])


_NAME = Column("Case", 30, lambda row: row["name"])
_SHAPE = Column("Shape", 30, lambda row: row["shape"])
_OURS = Column("portakern", 13, lambda row: _timing(row["seconds"], row["spread"]))
_PEER_TIME = Column("Its time", 13, _peer_time)
_PEER = Column("Fastest peer", 32, lambda row: row["fastest_peer"] or "")
_SPEEDUP = Column("Speed-up", 8, lambda r: f"{r['speedup']:.2f}x" if r["peers"] else "")
_TARGET = Column("Target", 13, _speed_target)
_RACE = [
    *(_NAME, _SHAPE, _OURS, _SPEEDUP, _TARGET._replace(width=28)),
    *(Column("Share of limit", 21, _share), _PEER, _PEER_TIME),
]

COLUMNS: dict[str, Sequence[Column]] = {
    "targets": _RACE,
    "workloads": [
        *(_NAME._replace(width=34), _SHAPE, _OURS, _SPEEDUP._replace(title="Ratio")),
        *(_TARGET, _PEER._replace(title="Yardstick"), _PEER_TIME),
    ],
    "sweep": _RACE,
    "bfloat16": _RACE,
    "model": [_NAME, _OURS, _SPEEDUP, _TARGET, _PEER_TIME._replace(title="With NumPy")],
    "finetune": [
        *(_NAME._replace(width=16), _SHAPE._replace(title="Batch", width=8)),
        *(Column(f"Loss, {x}", 15, partial(_losses, x)) for x in ("portakern", "sdpa")),
        _OURS._replace(title="Step, portakern", width=15),
        *(_PEER_TIME._replace(title="Step, sdpa"), _SPEEDUP),
    ],
    "startup": [
        _NAME,
        Column("Empty cache", 11, _seconds("first")),
        Column("Later process", 13, _seconds("later")),
        Column("Then a new shape", 16, _seconds("new_shape")),
        Column("Target", 0, _startup_target),
    ],
    "memory": [
        _NAME,
        _SHAPE,
        Column("Inputs", 9, _megabytes("inputs")),
        Column("Results", 9, _megabytes("results")),
        Column("Beyond those", 12, _megabytes("extra")),
        Column("Target", 0, _memory_target),
    ],
    "agreement": [
        _NAME,
        _SHAPE,
        Column("Same keys", 9, lambda row: f"{row['same_keys']:.4%}"),
        Column("In the same place", 17, lambda row: f"{row['same_places']:.2%}"),
        Column("Target", 0, _agreement_target),
    ],
    "scaling": [
        _NAME._replace(width=10),
        _SHAPE,
        Column("Visible pairs", 13, lambda row: f"{row['pairs'] / 1e6:.0f} million"),
        Column("Time", 9, _seconds("seconds")),
        Column("Per pair", 0, lambda r: f"{r['seconds'] / r['pairs'] * 1e9:.2f} ns"),
    ],
}
COLUMNS |= {
    "serving": COLUMNS["workloads"],
    "patterns": COLUMNS["workloads"],
    "dropin_calls": [
        *(_NAME, _SHAPE),
        Column("Run by", 9, lambda row: "portakern" if row["taken"] else "original"),
        *(_OURS._replace(title="Drop-in"), _PEER_TIME._replace(title="Original")),
        *(_SPEEDUP._replace(title="Ratio"), _TARGET),
    ],
    "dropin_models": [
        *(_NAME, _SHAPE._replace(title="Rows x tokens", width=13)),
        *(
            _OURS._replace(title="In patch()"),
            _PEER_TIME._replace(title="Stock"),
            _SPEEDUP,
        ),
    ],
    "cache_memory": COLUMNS["memory"],
    "grid_memory": [
        *COLUMNS["memory"][:-1],
        Column("Peak over inputs and results", 28, lambda row: f"{row['ratio']:.2f}x"),
        Column("Limit", 0, _ratio_limit),
    ],
}


def terminal_line(section: str, row: Row | None = None) -> str:
    """Format a row, or without one the titles."""
    cells = (
        (column.title if row is None else column.cell(row)).ljust(column.width)
        for column in COLUMNS[section]
    )
    return "  ".join(cells).rstrip()


def rst_table(columns: Sequence[Column], rows: Sequence[Row]) -> str:
    lines = [[column.title for column in columns]]
    lines += [[column.cell(row) for column in columns] for row in rows]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    rule = ["=" * width for width in widths]
    return "".join(
        "  ".join(map(str.ljust, cells, widths)).rstrip() + "\n"
        for cells in (rule, lines[0], rule, *lines[1:], rule)
    )
