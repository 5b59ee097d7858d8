"""Small calls on a cache, in which all that no query sees is NaN, and their oracle."""

from functools import partial

import numpy as np

from tests.support import caches, oracle
from tests.support.accuracy import GRADIENT_FACTOR, tolerance
from tests.support.cases import Shape, in_layout, normal

SHAPE = Shape((2,), 4, 2, 2, 12, 8)
OPERATIONS = ["attention", "sparse_attention", "lightning_indexer"]


def example(rng, operation, stored="int8", layout="bhsd", paged=True):
    """Return a call's arrays and its other options, both by name."""
    cache = caches.contiguous(rng, SHAPE, stored)
    if paged:  # Page 0 is unused, and so may not stand in for the hole.
        cache = caches.paged(rng, SHAPE, 4, stored)
        cache.block_table[:] = [[3, -1, 5], [3, 1, 7]]
    lengths = np.int32([10, 7])
    seen = np.arange(SHAPE.kv_len) < lengths[:, None]
    k, v, arrays = caches.poisoned(cache, seen).arguments(layout)
    options = {"layout": arrays.pop("layout")}
    arrays |= {"q": in_layout(normal(rng, SHAPE.arrays()[1]), layout), "k": k, "v": v}
    if operation == "sparse_attention":
        arrays["indices"] = rng.integers(-1, 7, (2, 1, 2, 5), np.int32)
    else:
        arrays["q_offset"], options["causal"] = lengths - SHAPE.q_len, True
    if operation == "lightning_indexer":
        arrays = {name: x for name, x in arrays.items() if name[0] != "v"}
        arrays["weights"], options["top_k"] = normal(rng, arrays["q"].shape[:-1]), 4
    return arrays, options


def floats_of(module, operation, options):
    """Make a function of arrays by name that gives out, or the indexer's scores."""
    function, is_indexer = getattr(module, operation), operation == "lightning_indexer"
    if module is not oracle:
        options = options | {"return_scores" if is_indexer else "return_lse": True}
    return lambda arrays: function(**arrays, **options)[1 if is_indexer else 0]


def by_oracle(operation, arrays, options):
    """The oracle multiplies hidden values by zero, so it gets none that is NaN."""
    clean = {n: np.where(x != x, np.ones_like(x), x) for n, x in arrays.items()}
    return floats_of(oracle, operation, options)(clean)


def assert_close(actual, operation, arrays, options):
    expected = by_oracle(operation, arrays, options)
    limit = tolerance(None, "float32") * abs(expected).max()
    np.testing.assert_allclose(actual, expected, 0, limit, equal_nan=False)


def differentiable(arrays):
    return [name for name, x in arrays.items() if x.dtype == np.float32]


def assert_gradients(rng, gradients, dout, operation, arrays, options):
    """Compare each with the oracle's difference quotient, in a random direction."""
    compute = partial(by_oracle, operation, options=options)
    for name, gradient in gradients.items():
        x, step = arrays[name].astype(float), rng.standard_normal(gradient.shape) * 1e-8
        change = compute(arrays | {name: x + step}) - compute(arrays | {name: x - step})
        assert not gradient[np.isnan(x)].any(), "what is unused has a zero gradient"
        limit = (
            GRADIENT_FACTOR * tolerance(None, "float32") * abs(gradient * step).sum()
        )
        assert abs((gradient * step).sum() - (change * dout).sum() / 2) < limit, name
