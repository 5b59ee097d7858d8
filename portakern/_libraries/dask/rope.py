"""RoPE, with or without the norm: one task for each chunk."""

from portakern._contract.calls import Results, RopeCall
from portakern._contract.dtypes import Array, dtype_name
from portakern._libraries.batching import run_on_host
from portakern._libraries.dask.graph import Graph, Output
from portakern._libraries.dask.grid import indices_of, leading_cuts


def build(call: RopeCall, backend: str | None) -> Results:
    # Apart, q and k each keep their own chunks and do not wait for the other.
    return tuple(
        _rotate(call._replace(q=x, q_weight=weight, k=None, k_weight=None), backend)
        for x, weight, _ in call.parts
    )


def _rotate(call: RopeCall, backend: str | None) -> Array:
    graph, x = Graph(call.name, call, backend), call.q
    *batch, heads, tokens = leading_cuts(x)
    if call.q_weight is not None and call.q_weight.shape[0] != x.shape[-1]:
        heads = (0, heads[-1])  # The norm runs across all of a token's heads.
    cuts = {"batch": batch, "q_heads": heads, "queries": tokens}
    # An array may name any row. Without one, a chunk needs only its tokens' rows.
    if call.positions is None and call.offsets is None:
        rows, cuts["rows"] = slice(call.offset, call.offset + tokens[-1]), tokens
        call = call._replace(cos=call.cos[..., rows, :], sin=call.sin[..., rows, :])

    part_at, axes, results = graph.cut_call(call, cuts), (*batch, heads, tokens), {}
    for index in indices_of(axes):
        numbers = dict(zip(cuts, (index[:-2], *index[-2:], index[-1]), strict=False))
        offset = 0 if call.offsets is None else tokens[index[-1]]
        part = part_at(numbers)._replace(offset=offset)
        results[index] = graph.task("kernel", run_on_host, part, backend)
    return graph.arrays(Output("out", results, axes, x.shape[-1:], dtype_name(x)))[0]
