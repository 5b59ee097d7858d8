"""The public call for the lightning indexer."""

from typing import Any

from portakern._arguments.frame import Frame, Layout
from portakern._arguments.key_range import Bounds, lower_key_range
from portakern._arguments.operands import check_keys
from portakern._arguments.scalars import flag, integer
from portakern._contract import Array, IndexerCall
from portakern._dispatch import check_backend
from portakern._entry import entry_point
from portakern._libraries.batching import run_batched

_INT32_MAX = 2**31 - 1


@entry_point
def lightning_indexer(
    q: Array,
    k: Array,
    weights: Array,
    top_k: int,
    *,
    causal: bool = False,
    q_offset: Array | int | None = None,
    key_range: Bounds | None = None,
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
    causal, q_offset, key_range, layout, backend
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
    check_backend(backend)
    with Frame("q", q, layout, min_rank=3) as frame:
        q, k = frame.lead, check_keys(frame, k)
        q_len, kv_len = q.shape[-2], k.shape[-2]
        if kv_len > _INT32_MAX:
            raise ValueError(f"k must have few enough keys for int32, got {kv_len}")
        top_k = integer("top_k", top_k)
        if not 0 <= top_k <= _INT32_MAX:
            raise ValueError(f"top_k must be between 0 and {_INT32_MAX}, got {top_k}")
        call = IndexerCall(
            q,
            k,
            _check_weights(frame, weights),
            lower_key_range(frame, q_len, kv_len, causal, None, q_offset, key_range),
            top_k,
            flag("return_scores", return_scores),
        )
        indices, scores = run_batched(frame.library, call, frame.batch, backend)
        if call.return_scores:
            return frame.drop_axes(indices), frame.drop_axes(scores)
        return frame.drop_axes(indices)


def _check_weights(frame: Frame, weights: Any) -> Array:
    weights = frame.floats("weights", weights)
    expected = frame.caller_shape(frame.lead.shape)[:-1]
    if weights.shape != expected:
        raise ValueError(
            f"weights must have q's shape without its last axis, {expected}, "
            f"got {tuple(weights.shape)}"
        )
    weights = frame.add_axes(frame.place(weights))
    return frame.library.swap_axes(weights, -2, -1) if frame.seq_major else weights
