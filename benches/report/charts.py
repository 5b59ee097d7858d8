"""Draw the charts of a results file."""

from collections.abc import Callable, Sequence
from itertools import groupby

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import (
    EngFormatter,
    FuncFormatter,
    LogLocator,
    NullFormatter,
    PercentFormatter,
)

from benches.harness.section import Row

_BLUE, _ORANGE, _GREY = "#2a6fb0", "#d9730d", "#555555"
_WIDTH = 8.0  # inches
_RATIO_LABEL = "the fastest peer's time over portakern's (log scale)"


def speedups(rows: Sequence[Row]) -> Figure:
    """The headline: how many times as fast each case runs as its fastest peer."""
    figure, axes = _listing([row["name"] for row in rows])
    ratios = [row["speedup"] for row in rows]
    colours = [_BLUE if ratio >= 1 else _ORANGE for ratio in ratios]
    axes.barh(range(len(rows)), [x - 1 for x in ratios], 0.65, left=1, color=colours)
    for line, row in enumerate(rows):
        peer = row["fastest_peer"]
        library = "ONNX Runtime" if peer.startswith("ONNX") else peer.split()[0]
        _label(axes, max(row["speedup"], 1), line, f"{row['speedup']:.2f}x {library}")
    _ratio_axis(axes, min(*ratios, 1) * 0.9, max(*ratios, 1) * 2.6)
    axes.set_title("Speed beside the fastest of PyTorch, ONNX Runtime and NumPy")
    return figure


def shares(rows: Sequence[Row]) -> Figure:
    figure, axes = _listing([row["name"] for row in rows])
    for by_arithmetic, label, colour in [
        (True, "of the FMA peak", _BLUE),
        (False, "of a plain read or copy", _ORANGE),
    ]:
        lines = [
            i for i, r in enumerate(rows) if (r["limit"] == "FMA") == by_arithmetic
        ]
        widths = [rows[line]["share"] for line in lines]
        if lines:
            axes.barh(lines, widths, 0.65, color=colour, label=label)
    for line, row in enumerate(rows):
        _label(axes, row["share"], line, f"{row['share']:.0%}")
    axes.set_xlim(0, 1.1 * max(1, *(row["share"] for row in rows)))
    axes.axvline(1, color=_GREY, linewidth=1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title("Share of the machine's limit")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def by_centre(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Group the sweep's points, slowest first."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row["name"].partition(":")[0], []).append(row)
    return {c: sorted(g, key=lambda row: row["speedup"]) for c, g in groups.items()}


def sweep(rows: Sequence[Row]) -> Figure:
    groups = by_centre(rows)
    figure, axes = _listing(list(groups), line_height=0.5)
    for line, points in enumerate(groups.values()):
        axes.scatter(
            [point["speedup"] for point in points],
            [line + 0.1 * (i % 5 - 2) for i in range(len(points))],
            c=[_BLUE if p["speedup"] >= p["target"] else _ORANGE for p in points],
            s=16,
        )
    ratios = [row["speedup"] for row in rows]
    _ratio_axis(axes, min(*ratios, 1) * 0.8, max(*ratios, 1) * 1.2)
    floor = rows[0]["target"]
    axes.set_title(f"{len(rows)} shapes, dtypes and options; orange is under {floor}x")
    return figure


def scaling(rows: Sequence[Row]) -> Figure:
    figure = Figure((_WIDTH, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, group in groupby(rows, lambda row: row["name"]):
        pairs, times = zip(*((r["pairs"], r["seconds"]) for r in group), strict=True)
        (drawn,) = axes.loglog(pairs, times, "o", label=name, markersize=5)
        even = [times[0] * count / pairs[0] for count in pairs]
        axes.loglog(pairs, even, color=drawn.get_color(), linewidth=0.8)
    for axis, unit in ((axes.xaxis, ""), (axes.yaxis, "s")):
        axis.set_major_locator(LogLocator(subs=(1, 3)))
        axis.set_major_formatter(EngFormatter(unit))
        axis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("visible query-key pairs")
    axes.set_title("Time, up to ten times the length; lines are exact proportion")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def memory(rows: Sequence[Row]) -> Figure:
    figure, axes = _listing([row["name"] for row in rows])
    given = [(row["inputs"] + row["results"]) / 1e6 for row in rows]
    extra = [row["extra"] / 1e6 for row in rows]
    lines = range(len(rows))
    axes.barh(lines, given, 0.65, color="#c5ccd3", label="inputs and results")
    axes.barh(lines, extra, 0.65, left=given, color=_BLUE, label="beyond those")
    for line in lines:
        _label(axes, given[line] + extra[line], line, f"+{extra[line]:.1f}")
    axes.margins(x=0.12)
    axes.set_xlabel("MB")
    axes.set_title("Peak memory of one call")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


# A chart's file name -> the section that it shows, and how.
CHARTS: dict[str, tuple[str, Callable[[Sequence[Row]], Figure]]] = {
    "speedups": ("targets", speedups),
    "shares": ("targets", shares),
    "sweep": ("sweep", sweep),
    "scaling": ("scaling", scaling),
    "memory": ("memory", memory),
}


def _listing(names: Sequence[str], line_height: float = 0.27) -> tuple[Figure, Axes]:
    """Start a chart with one line for each name, from the top down."""
    figure = Figure((_WIDTH, 1.1 + line_height * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    return figure, axes


def _label(axes: Axes, end: float, line: int, text: str) -> None:
    axes.annotate(text, (end, line), (4, 0), textcoords="offset points", va="center")


def _ratio_axis(axes: Axes, low: float, high: float) -> None:
    axes.set_xscale("log")
    axes.set_xlim(low, high)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axvline(1, color=_GREY, linewidth=1)
    axes.set_xlabel(_RATIO_LABEL)
