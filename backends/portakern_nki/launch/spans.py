"""Work out the tiles that a kernel visits, and those that it need not mask."""

from portakern._contract.calls import KeyedCall
from portakern._contract.key_range import Band, band_of
from portakern_nki.kernels.spans import Spans
from portakern_nki.kernels.tiles import PARTITIONS, blocks


def is_fixed(call: KeyedCall) -> bool:
    """Say whether the key ranges may be compiled in.

    Not if they may change at every call, as `key_range` and arrays may, and as a causal
    band or a window may when there are fewer queries than keys.
    """
    keys = call.scoring.keys
    if any(x is not None for x in (keys.start, keys.stop, keys.starts, keys.stops)):
        return False
    if keys.behind is None and keys.ahead is None:
        return True
    return keys.q_offsets is None and call.q.shape[2] >= call.kv.kv_len


def key_spans(call: KeyedCall, folds: int = 1) -> Spans:
    """Give the span of each tile of queries, of which `folds` heads lie end to end.

    With fewer queries than keys, the spans depend only on whether the queries are
    causal and inside the cache.
    """
    q_len, kv_len, fixed = call.q.shape[2], call.kv.kv_len, is_fixed(call)
    band = band_of(call)._replace(start=0, stop=kv_len)
    if q_len < kv_len:
        latest = kv_len - q_len + 1
        band_stop = latest if band.band_stop <= latest else kv_len
        band = band._replace(band_start=-q_len, band_stop=band_stop)
    spans = tuple(_span(band, rows, fixed) for rows in blocks(q_len, PARTITIONS))
    return spans * -(-q_len * folds // PARTITIONS) if folds > 1 else spans


def _span(band: Band, rows: slice, fixed: bool) -> tuple[int, int, int, int]:
    start, stop = band.span(rows.start, rows.stop)
    if start == stop:
        return 0, 0, 0, 0
    outer = start - start % PARTITIONS, min(stop + -stop % PARTITIONS, band.stop)
    start = max(rows.stop - 1 + band.band_start, 0)
    stop = rows.start + band.band_stop
    start += -start % PARTITIONS
    stop = band.stop if stop >= band.stop else stop - stop % PARTITIONS
    return (*outer, start, stop) if fixed and start < stop else (*outer, 0, 0)
