"""Check calls that the front end would refuse, or that only Dask makes.

Index arrays may hold anything, and a stray access kills the process, so tests run
`between_guard_pages` in one of its own.
"""

import faulthandler
import itertools

import numpy as np

from portakern._contract.calls import (
    AttentionCall,
    BackwardCall,
    IndexerCall,
    KeyRange,
    KeyValues,
    Origin,
    RopeCall,
    Scoring,
)
from portakern._contract.fields import map_fields
from portakern._contract.key_range import FAR
from tests.backends.numba.calls import NUMBA, run
from tests.backends.numba.guards import EDGES, fenced_target
from tests.support import cases, checks, oracle
from tests.support.accuracy import TOLERANCES, assert_rows_close
from tests.support.cases import Shape


def check_key_range(rng, shape, keys, origin, put=np.asarray):
    """Run forward, backward and the indexer. Keys that no query sees hold NaN."""

    def placed(call):
        return run(map_fields(lambda array, _: put(array), call))

    dout, q, k, v = cases.backward_inputs(rng, shape)
    start, stop = _exact_range(shape, keys, origin)
    options = {"key_range": (start, stop), "scale": 0.25}
    unseen = ~oracle.visible(q, k, key_range=(start, stop)).any((1, 2))
    kv = KeyValues(*(np.where(unseen[:, None, :, None], np.nan, x) for x in (k, v)))
    scoring = Scoring(0.25, keys=keys, origin=origin)

    out, lse = placed(AttentionCall(q, kv, scoring, return_lse=True))
    checks.assert_attended(NUMBA, q, (out, lse), oracle.attention(q, k, v, **options))
    gradients = placed(BackwardCall(q, kv, scoring, out, dout, lse))
    checks.assert_gradients(NUMBA, gradients, dout, q, k, v, **options)

    q, k, weights = cases.indexer_inputs(rng, shape)
    call = IndexerCall(q, KeyValues(k), scoring._replace(scale=1.0), weights, 7)
    expected, _ = oracle.lightning_indexer(q, k, weights, 7, key_range=(start, stop))
    np.testing.assert_array_equal(placed(call)[0], expected)
    return unseen


def _exact_range(shape, keys, origin):
    """Follow the definition of `KeyRange` in Python's integers."""
    rows = (*shape.batch, shape.q_len)

    def exact(value):
        return np.broadcast_to(np.asarray(value).astype(object), rows)

    offsets = keys.q_offset if keys.q_offsets is None else keys.q_offsets
    position = exact(offsets) + exact(np.arange(shape.q_len)) + origin.first_query
    first = None if keys.behind is None else position - keys.behind
    last = None if keys.ahead is None else position + keys.ahead + 1
    starts = 0, first, keys.start, keys.starts
    stops = origin.first_key + shape.kv_len, last, keys.stop, keys.stops
    start = np.max([exact(x) for x in starts if x is not None], 0)
    stop = np.min([exact(x) for x in stops if x is not None], 0)
    return start - origin.first_key, stop - origin.first_key


def _extremes(dtype, size):
    """List values around both ends of a dtype and of an axis, and around `FAR`."""
    limits = np.iinfo(dtype)
    centres = limits.min, -FAR, -(2**32), 0, size // 2, size, 2**32, FAR, limits.max
    values = [centre + step for centre in centres for step in (-2, -1, 0, 1, 2)]
    return np.array([x for x in values if limits.min <= x <= limits.max], dtype)


def _check_ranges(rng, dtype, put):
    values = _extremes(dtype, 29)
    origins = Origin(), Origin(0, 3, 5)
    # Decoding, and tiled attention. Every batch row has a value of its own.
    for q_len, origin in itertools.product((2, 11), origins):
        shape = Shape((len(values),), 2, 1, q_len, 29, 8)
        by_batch, by_query = values[:, None], rng.choice(values, (len(values), q_len))
        for array in (by_batch, by_query):
            for keys in (
                KeyRange(q_offsets=array),
                KeyRange(ahead=0, q_offsets=array),
                KeyRange(behind=4, q_offsets=array),
                KeyRange(behind=1, ahead=2, q_offsets=array),
                KeyRange(0, starts=array),
                KeyRange(0, starts=array[::-1], stops=array),
            ):
                check_key_range(rng, shape, keys, origin, put)
                yield


def _check_rope(rng, dtype, put):
    values, (cos, sin) = _extremes(dtype, 29), cases.tables(rng, (1, 29, 5))
    x = cases.normal(rng, (len(values), 2, 3, 12))
    positions = rng.permuted(np.repeat(values[:, None], 3, 1), axis=0)
    for offset, name in itertools.product((0, 2), ("offsets", "positions")):
        given = values if name == "offsets" else positions
        call = RopeCall(x, cos, sin, offset, **{name: given})
        (out,) = run(map_fields(lambda array, _: put(array), call))
        rows = given.astype(object)
        if name == "offsets":
            rows = rows[:, None] + offset + np.arange(3).astype(object)
        inside = (rows >= 0) & (rows < 29)
        safe = np.where(inside, rows, 0)
        expected = oracle.rope(x, cos[0], sin[0], positions=safe, rotary_dim=10)
        spoilt = ~inside[:, None, :, None] & (np.arange(12) < 10)
        np.testing.assert_array_equal(np.isnan(out), np.broadcast_to(spoilt, x.shape))
        assert_rows_close(
            np.where(spoilt, expected, out), expected, TOLERANCES["float32"]
        )
        yield


def between_guard_pages():
    """Return the number of cases checked."""
    faulthandler.enable()
    rng, count = np.random.default_rng(0), 0
    for edge, dtype in itertools.product(EDGES, ("int32", "int64")):
        with fenced_target(edge) as target:
            for check in (_check_ranges, _check_rope):
                count += sum(1 for _ in check(rng, dtype, target.put))
    return count
