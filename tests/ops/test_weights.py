import numpy as np
import pytest

import portakern as pk
from tests.support import cases
from tests.support.accuracy import assert_rows_close, tolerance
from tests.support.cases import SMALL, Shape, qkv
from tests.support.checks import check_weights
from tests.support.targets import DTYPES


@pytest.mark.parametrize("name", cases.ATTENTION_OPTIONS)
def test_option(target, rng, name):
    check_weights(target, *qkv(rng)[:2], **cases.attention_options(rng, SMALL)[name])


@pytest.mark.frameworks
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_is_their_product_with_v(target, rng, dtype, layout):
    q, k, v = qkv(rng, SMALL, dtype, layout=layout)
    options = cases.attention_options(rng, SMALL)["training"] | {"seed": 5}
    weights = check_weights(target, q, k, **options, layout=layout)
    out = target.run(pk.attention, q, k, v, **options, layout=layout)
    out, v = (cases.in_layout(x, layout).astype(np.float64) for x in (out, v))
    expected = weights.astype(np.float64) @ v.repeat(2, axis=1)
    assert_rows_close(out, expected, tolerance(target, dtype))


@pytest.mark.parametrize(
    "shape",
    [
        Shape((1,), 2, 1, 300, 2100, 8),
        Shape((2, 1, 3), 2, 1, 9, 11),
        Shape((0,)),
        Shape(q_len=0),
        Shape(kv_len=0),
        Shape(dim=0),
    ],
    ids=str,
)
def test_shape(target, rng, shape):
    options = {"window": (900, 0), "dropout": 0.5, "seed": 1}
    check_weights(target, *qkv(rng, shape)[:2], **options)


def test_a_few_rows(target, rng):
    q, k, _ = (x[0] for x in qkv(rng, Shape((), 1, 1, 40, 40)))
    options = {"causal": True, "alibi_slopes": [0.5]}
    whole = check_weights(target, q, k, **options)
    rows = check_weights(target, q[7:9], k, q_offset=7, **options)
    np.testing.assert_allclose(rows, whole[7:9], atol=1e-6)
