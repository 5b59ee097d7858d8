"""Redraw the pictures of patterns.rst from what each query really attends to."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

import portakern as pk

Array = NDArray[Any]

GRID = 9, 12
QUERY = {"color": "tab:orange", "edgecolors": "white", "zorder": 3}


def weights(indices: Array, q_len: int, kv_len: int, **options: Any) -> Array:
    q, k, v = np.zeros((1, q_len, 1)), np.zeros((1, kv_len, 1)), np.eye(kv_len)[None]
    found: Array = pk.sparse_attention(q, k, v, indices, **options)[0]
    return found


def cells(axes: Axes, title: str, shares: Array) -> None:
    shades = 0.1 + 0.65 * shares / (shares.max() or 1)
    places = (np.arange(length) for length in shares.shape[::-1])
    style: dict[str, Any] = {"edgecolors": "white", "linewidth": 0.5}
    axes.pcolormesh(*places, shades, cmap="Blues", vmin=0, vmax=1, **style)
    axes.set(xticks=[], yticks=[], aspect="equal", frame_on=False)
    axes.invert_yaxis()
    axes.set_title(title, family="monospace", size=9)


def windows(
    axes: Axes, title: str, queries: list[tuple[int, int]], indices: Array, **more: Any
) -> None:
    seen = weights(indices, len(indices), len(indices), **more).reshape(*GRID, *GRID)
    cells(axes, title, np.max([seen[query] for query in queries], 0))
    axes.scatter(*np.transpose(queries)[::-1], **QUERY)


def grids() -> Figure:
    figure = Figure((9, 4.2), layout="constrained")
    upper, lower = figure.subfigures(2, height_ratios=(3, 2))
    cases: dict[str, tuple[list[tuple[int, int]], dict[str, Any]]] = {
        "kernel_size=3": ([(0, 0), (5, 7)], {}),
        "dilation=2": ([(4, 6)], {"dilation": 2}),
        "periodic=(False, True)": ([(0, 0)], {"periodic": (False, True)}),
    }
    for axes, title in zip(upper.subplots(1, 3), cases, strict=True):
        queries, options = cases[title]
        windows(axes, title, queries, pk.neighborhood_indices(GRID, 3, **options))

    volume = 5, *GRID
    indices = pk.neighborhood_indices(volume, (3, 3, 5))
    seen = weights(indices, len(indices), len(indices)).reshape(*volume, *volume)
    levels = lower.subplots(1, 5)
    for level, axes in enumerate(levels):
        cells(axes, "", seen[2, 4, 6, level])
        axes.set_xlabel(f"level {level}")
    levels[2].scatter(6, 4, s=20, **QUERY)
    lower.suptitle(f"grid={volume}, kernel_size=(3, 3, 5)", family="monospace", size=9)
    return figure


def points() -> Figure:
    figure = Figure((9, 3.4), layout="constrained")
    cloud, *matrices = figure.subplots(1, 3)
    drawn = np.random.default_rng(0).random((200, 2))
    orders = {"in random order": drawn, "sorted": drawn[drawn[:, 0].argsort()]}
    for axes, (title, xy) in zip(matrices, orders.items(), strict=True):
        nearest = np.linalg.norm(xy[:, None] - xy, axis=-1).argsort()[:, :8]
        seen = weights(nearest, len(xy), len(xy)) > 0
        axes.imshow(0.1 + 0.9 * seen, cmap="Blues", vmin=0, interpolation="nearest")
        axes.set(title=f"Points {title}", xlabel="key", ylabel="query", frame_on=False)
        axes.set(xticks=[], yticks=[])
    cloud.scatter(*xy.T, s=12, color="lightsteelblue")
    for query in 20, 100, 170:
        for key in xy[seen[query]]:
            cloud.plot(*np.transpose([xy[query], key]), ".-", color="tab:blue", lw=0.8)
        cloud.scatter(*xy[query], **QUERY)
    cloud.set(title="The 8 nearest", xticks=[], yticks=[], aspect="equal")
    cloud.set_frame_on(False)
    return figure


def sequences() -> Figure:
    figure = Figure((9, 3.1), layout="constrained")
    local = pk.neighborhood_indices(16, 3)
    extended = np.concat([local, np.broadcast_to([16, 17], (16, 2))], 1)
    blocks = np.array([[0, -1], [0, 1], [2, 3], [1, 3]])
    cases = {
        "two global keys": weights(extended, 16, 18),
        "block_size=(4, 4)": weights(blocks, 16, 16, block_size=(4, 4)),
        "block_size=(4, 4), causal=True": weights(
            blocks, 16, 16, block_size=(4, 4), causal=True
        ),
    }
    panels = figure.subplots(1, 3, width_ratios=(18, 16, 16))
    for axes, (title, shares) in zip(panels, cases.items(), strict=True):
        cells(axes, title, shares > 0)
        axes.set(xlabel="key", ylabel="query")
    return figure


def biases() -> Figure:
    figure = Figure((9, 2.5), layout="constrained")
    wrapped = pk.neighborhood_indices(GRID, 5, periodic=True)
    sliding = pk.neighborhood_indices(GRID, 5)
    by_slot = -0.6 * np.hypot(*np.mgrid[-2:3, -2:3]).ravel()
    rows, columns = np.divmod(sliding, GRID[1])
    own_row, own_column = np.divmod(np.arange(len(sliding))[:, None], GRID[1])
    by_offset = -0.6 * np.hypot(rows - own_row, columns - own_column)
    cases = {
        "periodic, by slot": (wrapped, by_slot),
        "sliding, by slot: off centre": (sliding, by_slot),
        "sliding, by offset": (sliding, by_offset),
    }
    for axes, title in zip(figure.subplots(1, 3), cases, strict=True):
        indices, bias = cases[title]
        windows(axes, title, [(4, 0)], indices, bias=bias)
    return figure


if __name__ == "__main__":
    with matplotlib.rc_context({"font.size": 9, "axes.titlesize": 9}):
        for draw in grids, points, sequences, biases:
            path = Path(__file__).with_name(f"patterns_{draw.__name__}.png")
            draw().savefig(path)
            Image.open(path).convert("RGB").quantize(128).save(path, optimize=True)
