"""Lower a call's scoring to what the kernels read.

A kernel is compiled anew for each value of a constant. So which keys a query sees
is always data, and constants only say which tiles need no visit.
"""

from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

from portakern._contract.calls import AttentionCall, BackwardCall, KeyedCall
from portakern._contract.dtypes import FLOATS, Array, dtype_name
from portakern._contract.key_range import Band, band_of, bounds_of
from portakern_nki.kernels.scoring import Settings
from portakern_nki.kernels.spans import Spans
from portakern_nki.kernels.visibility import visibility
from portakern_nki.launch.addends import alibi_table, narrow_bias, narrow_mask
from portakern_nki.launch.arrays import cast, upload
from portakern_nki.launch.program import launch
from portakern_nki.launch.rows import Rows
from portakern_nki.launch.spans import is_fixed


class Lowered(NamedTuple):
    """The last seven arguments of both attention kernels."""

    bounds: Array
    mask: Array | None
    bias: Array | None
    alibi: Array | None
    constants: tuple[object, ...]
    seeing: Array | None
    seen: Array | None


def lower(call: AttentionCall | BackwardCall, rows: Rows, spans: Spans) -> Lowered:
    scale, softcap = call.scoring.scale, call.scoring.softcap
    q_len, kv_heads, kv_len = call.q.shape[2], call.kv.kv_heads, call.kv.kv_len
    band, cuts = band_of(call), bounds_of(call)
    edges = _band_edges(band, q_len, rows.folds)
    bounds = _cut(upload(edges[None, None], call.q), cuts, rows.folds)

    mask = None if rows.mask is None else narrow_mask(rows.fold(rows.mask))
    bias = None if rows.bias is None else narrow_bias(rows.fold(rows.bias))
    alibi = None if call.scoring.alibi_slopes is None else rows.fold(alibi_table(call))
    floor = 0.0
    if mask is not None and dtype_name(mask) != "bool":
        floor = FLOATS[dtype_name(mask)].lowest

    if all(array is None for array in (mask, bias, *cuts)):
        flags = _band_visibility(edges, kv_len)
        seeing, seen = (
            None if is_fixed(call) and array.all() else upload(array, call.q)
            for array in flags
        )
    else:
        seeing, seen = launch(visibility, bounds, mask, bias, spans, floor, kv_len)
        seen = seen.reshape(seen.shape[0], min(seen.shape[1], kv_heads), -1, kv_len)
        seen = array_namespace(seen).max(seen, axis=2)[..., None]

    softcap = None if softcap is None else float(softcap)
    settings = Settings(
        spans, float(scale), softcap, floor, call.seq_major, call.unrounded
    )
    return Lowered(bounds, mask, bias, alibi, tuple(settings), seeing, seen)


def key_bounds(call: KeyedCall) -> Array:
    """Give each query's first key and stop, as ``(batch|1, 1, q_len, 2)``."""
    edges = _band_edges(band_of(call), call.q.shape[2], 1)
    return _cut(upload(edges[None, None], call.q), bounds_of(call), 1)


def _cut(bounds: Array, cuts: tuple[Array | None, Array | None], folds: int) -> Array:
    """Tighten a band's bounds by the starts and stops that come from arrays."""
    if all(cut is None for cut in cuts):
        return bounds
    xp, edges = array_namespace(bounds), []
    for side, (cut, tighter) in enumerate(
        zip(cuts, (xp.maximum, xp.minimum), strict=True)
    ):
        edge = bounds[:, 0, :, side]
        if cut is not None:
            repeats = 1, (folds if cut.shape[1] > 1 else 1)
            edge = tighter(edge, xp.tile(cast(cut, "float32"), repeats))
        edges.append(edge)
    return xp.stack(xp.broadcast_arrays(*edges), axis=-1)[:, None]


def _band_edges(band: Band, q_len: int, folds: int) -> NDArray[np.float32]:
    queries = np.tile(np.arange(q_len), folds)
    starts = np.maximum(queries + band.band_start, band.start)
    stops = np.minimum(queries + band.band_stop, band.stop)
    return np.stack([starts, stops], axis=-1).astype(np.float32)


def _band_visibility(
    edges: NDArray[np.float32], kv_len: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Do the `visibility` kernel's work for a band, whose keys form a single run."""
    seeing = edges[:, 0] < edges[:, 1]
    seen = np.zeros((1, 1, kv_len, 1), np.float32)
    if seeing.any():
        seen[0, 0, int(edges[seeing].min()) : int(edges[seeing].max())] = 1
    return seeing.astype(np.float32).reshape(1, 1, -1, 1), seen
