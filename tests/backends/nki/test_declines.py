"""A call that is not native is declined with the reason, before any kernel runs."""

from unittest import mock

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import portakern as pk
from tests.backends.nki.targets import open_model


def ones(*shape, dtype=np.float32):
    return np.broadcast_to(np.ones((), dtype), shape)


X, WIDE, LONG = ones(1, 2, 4), ones(1, 2, 1025), ones(1, 2**24 + 1, 4)
DOUBLE, TABLE = ones(1, 2, 4, dtype=np.float64), ones(2, 2)


@pytest.mark.parametrize(
    ("function", "arguments", "reason"),
    [
        (pk.rope, (DOUBLE, TABLE, TABLE), "no float64"),
        (pk.rope, (ones(1, 4098), *[ones(1, 2049)] * 2), "head sizes up to 4,096"),
        (pk.rope, (X, *[ones(2**24 + 1, 2)] * 2), "table lengths up to 16,777,216"),
        (
            pk.qk_norm_rope,
            (ones(3585, 2, 4), X, ones(14340), ones(4), TABLE, TABLE),
            "norm widths up to 14,336",
        ),
        (pk.attention, (DOUBLE, DOUBLE, DOUBLE), "no float64"),
        (pk.attention, (X, DOUBLE, DOUBLE), "no float64"),
        (pk.attention, (X, LONG, LONG), "lengths up to 16,777,216"),
        (pk.attention, (X, X, WIDE), "head sizes up to 1,024"),
        (pk.attention_backward, (X, WIDE, WIDE, X, X, ones(1, 2)), "up to 1,024"),
        (pk.lightning_indexer, (X, LONG, ones(1, 2), 1), "lengths up to 16,777,216"),
        (pk.lightning_indexer, (X, LONG[:, :5000], ones(1, 2), 4097), "top_k up to"),
        (
            pk.sparse_attention,
            (X, X, X, ones(1, 2, 1, dtype=int)),
            "no kernel for sparse",
        ),
        (
            pk.sparse_attention_backward,
            (X, X, X, X, ones(2, 1, dtype=int), X, ones(1, 2)),
            "no kernel for sparse attention backward",
        ),
    ],
)
def test_declined(chip, function, arguments, reason):
    with pytest.raises(pk.BackendError, match=reason):
        function(*arguments, backend="nki")
    assert not chip.launches


@pytest.mark.parametrize("seed", [1, np.array([1])])
@pytest.mark.parametrize(
    ("function", "arguments"),
    [(pk.attention, [X] * 3), (pk.attention_backward, [*[X] * 5, ones(1, 2)])],
)
def test_dropout_is_declined(chip, function, arguments, seed):
    with pytest.raises(pk.BackendError, match="Philox's, which needs 64-bit products"):
        function(*arguments, dropout=0.1, seed=seed, backend="nki")
    assert not chip.launches


@pytest.mark.parametrize(
    ("k", "options", "reason"),
    [
        (X[None], {"block_table": [0]}, "does not support block_table"),
        (X.astype(np.int8), {"k_scale": 1.0}, "does not support k in int8"),
        (X.astype(float8_e4m3fn), {"k_scale": ones(1, 2)}, "k in float8_e4m3fn"),
    ],
)
def test_caches_are_declined(chip, k, options, reason):
    with pytest.raises(pk.BackendError, match=reason):
        pk.attention(X, k, k, v_scale=options.get("k_scale"), **options, backend="nki")
    with pytest.raises(pk.BackendError, match=reason):
        pk.lightning_indexer(X, k, ones(1, 2), 1, **options, backend="nki")
    assert not chip.launches


def test_top_k_past_the_limit_is_native_when_there_are_fewer_keys(chip):
    indices = pk.lightning_indexer(X, X, ones(1, 2), 5000, backend="nki")
    assert indices[0, 0].tolist() == [0, 1] + [-1] * 4998


def test_running_out_of_memory_is_not_held_against_a_kernel(chip):
    from portakern_nki.launch import program

    with (
        mock.patch.object(program, "_jit", side_effect=MemoryError("full")),
        pytest.raises(pk.BackendError, match="MemoryError: full"),
    ):
        pk.rope(X, TABLE, TABLE, backend="nki")
    assert pk.rope(X, TABLE, TABLE, backend="nki")[0, 0].tolist() == [0, 0, 2, 2]


def test_trn1_runs_only_rope():
    with open_model(generation=2):
        assert pk.rope(X, TABLE, TABLE, backend="nki")[0, 0].tolist() == [0, 0, 2, 2]
        with pytest.raises(pk.BackendError, match="needs Trn2 or later"):
            pk.attention(X, X, X, backend="nki")
        with pytest.raises(pk.BackendError, match="needs Trn2 or later"):
            pk.lightning_indexer(X, X, ones(1, 2), 1, backend="nki")
