"""Every path through the kernels, at ragged sizes, against the oracle.

A stray access kills the process, so tests run this in one of its own.
"""

import faulthandler
import itertools

import numpy as np

import portakern as pk
from tests.backends.numba.guards import EDGES, fenced_target
from tests.support import caches, cases, checks, oracle
from tests.support.accuracy import assert_rows_close, tolerance
from tests.support.cases import Shape, normal

# Adjacent channels may be read in place, and all else is staged.
PREFILL = [
    Shape((2,), 4, 2, 37, 53, 32),
    Shape((1,), 3, 1, 101, 211, 17, 35),
    Shape((1,), 1, 1, 9, 97, 1, 3),
    Shape((1,), 2, 2, 70, 99, 136, 72),
    Shape((1,), 1, 1, 11, 1031, 7),  # split keys
    Shape((64,), 4, 4, 9, 10, 19),  # several heads to a task
]
DECODE = [
    Shape((2,), 4, 4, 1, 101, 32, 16),
    Shape((1,), 7, 1, 1, 13, 19, 33),
    Shape((1,), 3, 3, 5, 98, 1),
    Shape((1,), 6, 2, 1, 1031, 48),  # split keys
]
OPTIONS = ("plain", "sliding-window", "boolean-mask", "query-mask", "all-added")
OPTIONS += "pair-bias", "training"
LAYOUTS = ("bhsd", "bshd")
VIEWS = ("contiguous", "reversed", "stepped", "odd-strides")


def run(dtypes, edges=EDGES):
    """Return the number of calls checked."""
    faulthandler.enable()
    rng, count = np.random.default_rng(0), 0
    families = dict.fromkeys((_rope, _attention, _sparse, _indexer, _caches), rng)
    families[_patterns] = np.random.default_rng(0)
    for edge, dtype in itertools.product(edges, dtypes):
        with fenced_target(edge) as target:
            for calls, rng in families.items():
                for check, arguments, options in calls(rng, dtype):
                    # Other views take other paths, but need not repeat every case.
                    for view in (VIEWS[0], VIEWS[1 + rng.integers(len(VIEWS) - 1)]):
                        _check(check, target, view, arguments, options)
                        count += 1
    return count


def _check(check, target, view, arguments, options):
    arguments, options = (
        cases.viewed(cases.VIEWS[view], x) for x in (arguments, options)
    )
    try:
        check(target, *arguments, **options)
    except AssertionError as error:
        shapes = [np.shape(x) for x in arguments]
        error.add_note(f"{check.__name__} {view} {shapes} {list(options)}")
        raise


def _into_out(target, q, k, v, **options):
    expected = oracle.attention(q, k, v, **options)[0]
    out = np.zeros_like(q, shape=expected.shape)
    out = target.run(pk.attention, q, k, v, out=out, **options)
    assert_rows_close(out, expected, tolerance(target, q.dtype))


def _in_place(target, x, cos, sin, **options):
    out = target.put(x)
    pk.rope(out, cos, sin, out=out, backend="numba", **options)
    expected = oracle.rope(x, cos, sin, **options)
    assert_rows_close(out, expected, tolerance(target, x.dtype))


def _rope(rng, dtype):
    sizes = (2, 2), (6, 6), (34, 34), (64, 64), (75, 38), (130, 130)
    for (dim, rotary), layout, interleaved in itertools.product(
        sizes, LAYOUTS, (False, True)
    ):
        q, k = (
            cases.in_layout(normal(rng, (2, n, 37, dim), dtype), layout) for n in (3, 1)
        )
        tables = cases.tables(rng, (37, rotary // 2), dtype)
        options = {"rotary_dim": rotary, "interleaved": interleaved, "layout": layout}
        positions = {"positions": rng.permutation(37).astype(np.int32)}
        weights = normal(rng, 3 * dim, dtype), normal(rng, dim, dtype)
        yield checks.check_rope, (q, *tables), options | positions
        yield _in_place, (q, *tables), options | {"inverse": True}
        yield checks.check_qk_norm_rope, (q, k, *weights, *tables), options


def _attention(rng, dtype):
    for shape in PREFILL + DECODE:
        every = cases.attention_options(rng, shape)
        for name, layout in zip(OPTIONS, itertools.cycle(LAYOUTS)):
            dout, *qkv = cases.backward_inputs(rng, shape, dtype, layout=layout)
            options = every[name] | {"layout": layout}
            yield checks.check_attention, tuple(qkv), options
            yield checks.check_backward, (dout, *qkv), options
        for layout in LAYOUTS:
            yield (
                _into_out,
                cases.qkv(rng, shape, dtype, layout=layout),
                {"layout": layout},
            )


def _sparse(rng, dtype):
    shapes = (
        Shape((2,), 4, 2, 3, 53, 32),
        Shape((1,), 5, 1, 2, 7, 19, 5),
        Shape((1,), 26, 2, 2, 99, 32, 16),
        Shape((1,), 37, 1, 1, 99, 41, 9),
    )
    for shape, slots, layout in itertools.product(shapes, (1, 101, 1031), LAYOUTS):
        indices = cases.key_lists(rng, shape, slots)
        indices[..., 0] = shape.kv_len - 1
        qkv = cases.qkv(rng, shape, dtype, layout=layout)
        yield checks.check_sparse, (*qkv, indices), {"layout": layout}


def _patterns(rng, dtype):
    for shape, block_size, slots in (
        (Shape((2,), 2, 2, 37, 53, 32), (1, 1), 16),
        (Shape((1,), 3, 1, 70, 301, 17, 35), (1, 1), 49),
        (Shape((1,), 1, 1, 17, 999, 112, 1), (1, 1), 259),  # runs of slots
        (Shape((1,), 17, 1, 3, 211, 19), (1, 1), 301),  # tiles, in rounds
        (Shape((1,), 2, 2, 19, 99, 7), (3, 7), 5),
        (Shape((1,), 2, 1, 101, 211, 33, 16), (37, 50), 7),
    ):
        indices = cases.key_lists(rng, shape, slots, 1, block_size)
        indices[..., 0] = (shape.kv_len - 1) // block_size[1]
        others = cases.range_options(rng, shape)["query-ranges"]
        if block_size == (1, 1):
            others["bias"] = cases.bias(rng, (shape.q_heads, 1, slots), dtype)
        for options, layout in zip(({}, others), LAYOUTS, strict=True):
            dout, *qkv = cases.backward_inputs(rng, shape, dtype, layout=layout)
            options = options | {"block_size": block_size, "layout": layout}
            yield checks.check_sparse, (*qkv, indices), options
            yield checks.check_backward, (dout, *qkv, indices), options


def _indexer(rng, dtype):
    shapes = (
        Shape((2,), 4, 2, 37, 53, 32),
        Shape((1,), 101, 1, 3, 67, 19),
        Shape((1,), 1, 1, 99, 33, 1),
        Shape((1,), 3, 1, 1, 1031, 7),
    )
    for shape, top_k in itertools.product(shapes, (1, 32, 65)):
        every = cases.range_options(rng, shape)
        names = "plain", "causal", "query-ranges", "no-keys"
        for name, layout in zip(names, itertools.cycle(LAYOUTS)):
            inputs = cases.indexer_inputs(rng, shape, dtype, layout=layout)
            yield (
                checks.check_indexer,
                (*inputs, top_k),
                every[name] | {"layout": layout},
            )


def _caches(rng, dtype):
    """8 bits are read in the same way beside any q."""
    kinds = ("float32", "int8") if dtype == "float32" else (dtype,)
    pagings = zip(itertools.cycle((1, 5, 16)), itertools.cycle(LAYOUTS))
    for shape, stored in itertools.product(PREFILL[:2] + DECODE, kinds):
        page_size, layout = next(pagings)
        cache = caches.paged(rng, shape, page_size, stored, whole=True, holes=0.2)
        cache.block_table[..., -1] = len(cache.k) - 1
        k, v, options = cache.arguments(layout)
        q, _, weights = cases.indexer_inputs(rng, shape, dtype, layout=layout)
        small = (q / 8).astype(dtype)
        ranges = cases.range_options(rng, shape)["query-ranges"]
        yield checks.check_attention, (small, k, v), options
        yield checks.check_attention, (small, k, v), options | ranges
        yield checks.check_sparse, (small, k, v, cases.key_lists(rng, shape)), options
        if dtype == "float32":
            options = {name: x for name, x in options.items() if name != "v_scale"}
            yield checks.check_indexer, (q, k, weights, 65), options
