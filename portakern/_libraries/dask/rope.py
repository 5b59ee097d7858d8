"""RoPE, with or without the norm: one task for each chunk."""

from portakern._contract import Array, Results, RopeCall, dtype_name
from portakern._libraries.dask.graph import Graph, Output
from portakern._libraries.dask.grid import indices_of, leading_cuts
from portakern._libraries.dask.kernel import run_kernel


def rope(call: RopeCall, backend: str | None) -> Results:
    # Apart, q and k each keep their own chunks and do not wait for the other.
    weights = call.weights or (None,) * len(call.xs)
    names = ("x",) if call.weights is None else ("q", "k")
    rest = call._replace(xs=(), weights=None)
    return tuple(
        _rotate(rest, *each, backend)
        for each in zip(names, call.xs, weights, strict=True)
    )


def _rotate(
    call: RopeCall, name: str, x: Array, weight: Array | None, backend: str | None
) -> Array:
    graph = Graph("rope", call, name, x, weight, backend)
    *batch, heads, tokens = leading_cuts(x.ndim - 1, x)
    if weight is not None and weight.shape[0] != x.shape[-1]:
        heads = (0, heads[-1])  # The norm runs across all of a token's heads.
    axes = (*batch, heads, tokens)
    xs = graph.cut(name, x, axes)
    weights = graph.cut(f"{name}_weight", weight, ())
    positions = graph.cut("positions", call.positions, (*batch, tokens))

    # A position may name any row. Without them, a chunk needs only its tokens' rows.
    rows, table_axes = slice(None), batch
    if call.positions is None:
        rows = slice(call.offset, call.offset + tokens[-1])
        table_axes = [*batch, tokens]
    cos = graph.cut("cos", call.cos[..., rows, :], table_axes)
    sin = graph.cut("sin", call.sin[..., rows, :], table_axes)

    results = {}
    for index in indices_of(axes):
        token_index = (*index[:-2], index[-1])
        part = call._replace(
            xs=(xs[index],),
            cos=cos[token_index],
            sin=sin[token_index],
            positions=positions[token_index],
            offset=0,
            weights=None if weight is None else (weights[()],),
        )
        results[index] = graph.task("kernel", run_kernel, part, backend)
    return graph.arrays(Output("out", results, axes, x.shape[-1:], dtype_name(x)))[0]
