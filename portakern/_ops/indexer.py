"""The public call for the lightning indexer."""

from typing import Any

from portakern._arguments.frame import Frame, Layout
from portakern._arguments.key_range import MOVING, Bounds, lower_key_range
from portakern._arguments.key_values import check_keys
from portakern._arguments.scalars import flag, integer
from portakern._contract.calls import IndexerCall, Scoring
from portakern._contract.dtypes import Array
from portakern._plans.signature import planned
from portakern._plans.tape import Operand

_INT32_MAX = 2**31 - 1


@planned(*MOVING, growing=True)
def lightning_indexer(
    q: Array,
    k: Array,
    weights: Array,
    top_k: int,
    *,
    causal: bool = False,
    q_offset: Array | int | None = None,
    key_range: Bounds | None = None,
    block_table: Array | None = None,
    k_scale: Array | float | None = None,
    return_scores: bool = False,
    layout: Layout = "bhsd",
    backend: str | None = None,
) -> Any:
    """Pick each query's best keys, as DeepSeek's sparse attention does.

    For each key head, ``score[i, j]`` is the sum over its query heads ``g`` of
    ``weights[g, i] * max(0, q[g, i] . k[j])``. The full score tensor is never
    stored. The selection is exact: best first, ties to the lower index, NaN below
    every number.

    Parameters
    ----------
    q : array, shape ``(*batch, q_heads, q_len, dim)``
    k : array, shape ``(*batch, kv_heads, kv_len, dim)``
        Grouped as in `attention`.
    weights : array
        Shaped like `q` without its last axis. May be negative.
    top_k : int
        The number of keys to pick.
    causal, q_offset, key_range, block_table, k_scale, layout, backend
        As in `attention`.
    return_scores : bool
        Also return the scores of the picked keys.

    Returns
    -------
    indices : int32 array, shape ``(*batch, kv_heads, q_len, top_k)``
        That shape in either layout, ready for `sparse_attention`. Slots past the
        number of visible keys hold -1.
    scores : array, shaped like ``indices``
        Only with `return_scores`. float32, or float64 if `q` is; ``-inf`` in
        unused slots.

    Examples
    --------
    >>> q = np.ones((1, 1, 1))
    >>> k = np.array([[[1.0], [3.0], [-2.0]]])
    >>> pk.lightning_indexer(q, k, np.ones((1, 1)), top_k=4)
    array([[[ 1,  0,  2, -1]]], dtype=int32)
    """
    frame = Frame("q", q, layout, min_rank=3)
    kv, top_k = check_keys(frame, k, block_table, k_scale), integer("top_k", top_k)
    size, most = kv.kv_len, _INT32_MAX
    if kv.block_table is not None:  # torch.export cannot bound a product of sizes.
        size, most = kv.block_table.shape[-1], most // max(kv.k.shape[-2], 1)
    if size > most and kv.kv_len:
        raise ValueError(f"k must have few enough keys for int32, got {kv.kv_len}")
    if not 0 <= top_k <= _INT32_MAX:
        raise ValueError(f"top_k must be between 0 and {_INT32_MAX}, got {top_k}")
    keys = lower_key_range(frame, kv, causal, None, q_offset, key_range)
    weights = _check_weights(frame, weights)
    scored = flag("return_scores", return_scores)
    scoring = Scoring(1.0, keys=keys)
    call = IndexerCall(frame.lead, kv, scoring, weights, top_k, scored, frame.seq_major)
    results = [frame.drop_axes(x) for x in frame.run(call, backend, 2 if scored else 1)]
    return tuple(results) if scored else results[0]


def _check_weights(frame: Frame, value: Any) -> Operand:
    weights, expected = frame.floats("weights", value), frame.given.shape[:-1]
    if weights.shape != expected:
        raise ValueError(
            f"weights must have q's shape without its last axis, {expected}, "
            f"got {weights.shape}"
        )
    weights = frame.add_axes(frame.place(weights))
    return weights.swap(-2, -1) if frame.seq_major else weights
