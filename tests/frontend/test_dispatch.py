"""Which back end runs a call, and what happens when it cannot."""

import warnings
from unittest import mock

import array_api_strict
import numpy as np
import pytest

import portakern as pk
from portakern import _dispatch
from portakern._contract.backend import DeclinedError
from tests.support import oracle, targets
from tests.support.accuracy import assert_rows_close, tolerance
from tests.support.cases import qkv
from tests.support.spies import intercept, spy_on


@pytest.fixture
def declining():
    """Make the Numba back end decline attention, as if for the first time."""
    decline = mock.Mock(side_effect=DeclinedError("it is resting"))
    with (
        intercept("numba", decline, ["attention"]),
        mock.patch.object(_dispatch, "_reported", set()),
    ):
        yield decline


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("numba", "numba"),
        ("strict", "numba"),
        ("strict-device", "portable"),
        ("torch", "numba"),
        ("jax", "numba"),
    ],
)
def test_the_default_follows_the_arrays(rng, name, backend):
    inputs = qkv(rng)
    with targets.open_target(name) as kind, spy_on(backend) as calls:
        held = kind.put_all(inputs)
        out = kind.fetch(pk.attention(*held), like=held[0])
    assert len(calls) == 1
    assert_rows_close(out, oracle.attention(*inputs)[0], tolerance(None, "float32"))


def test_any_library_in_host_memory_can_use_out(rng):
    inputs = qkv(rng)
    q, k, v = map(array_api_strict.asarray, inputs)
    out = array_api_strict.zeros_like(q)
    assert pk.attention(q, k, v, out=out, backend="numba") is out
    np.testing.assert_array_equal(np.from_dlpack(out), pk.attention(*inputs))


def test_a_fallback_gives_its_reason_once(rng, declining):
    inputs = qkv(rng)
    with pytest.warns(pk.FallbackWarning, match="numba.*it is resting") as caught:
        out = pk.attention(*inputs)
    assert [warning.filename for warning in caught] == [__file__]
    assert_rows_close(out, oracle.attention(*inputs)[0], tolerance(None, "float32"))
    with warnings.catch_warnings(action="error"):
        pk.attention(*inputs)
    declining.side_effect = DeclinedError("it is away")
    with pytest.warns(pk.FallbackWarning, match="it is away"):
        pk.attention(*inputs)


@pytest.mark.usefixtures("declining")
def test_a_warning_turned_into_an_error_stops_every_fallback(rng):
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(pk.FallbackWarning):
            pk.attention(*qkv(rng))


@pytest.mark.usefixtures("declining")
def test_a_named_back_end_runs_or_raises(rng):
    q, k, v = qkv(rng)
    out = np.zeros_like(q)
    with pytest.raises(pk.BackendError, match="it is resting"):
        pk.attention(q, k, v, out=out, backend="numba")
    assert not out.any()


@pytest.mark.parametrize(
    ("name", "backend"),
    [("numba", "cupy"), ("strict-device", "numba"), ("torch", "nki"), ("jax", "cupy")],
)
def test_arrays_never_change_device(rng, name, backend):
    with (
        targets.open_target(name) as kind,
        pytest.raises(pk.BackendError, match="does not take"),
    ):
        pk.attention(*kind.put_all(qkv(rng)), backend=backend)


@pytest.mark.parametrize("missing", ["numba", "llvmlite"])
def test_without_numba_the_portable_back_end_answers(python, missing):
    python(f"""
        import sys
        sys.modules["{missing}"] = None
        import numpy as np, pytest, portakern as pk

        assert "numba" not in pk.available_backends()
        x = np.ones((2, 4))
        with pytest.warns(pk.FallbackWarning, match="(?i): .*{missing}"):
            assert (pk.attention(x, x, x) == 1).all()
        with pytest.warns(pk.FallbackWarning):
            assert (pk.rope(x, x[:, :2], 0 * x[:, :2]) == 1).all()
    """)


def test_available_backends_can_run():
    x = np.ones((2, 4), np.float32)
    names = pk.available_backends()
    assert {"numba", "portable"} <= set(names)
    if "nki" not in names:
        with pytest.raises(pk.BackendError, match="nki"):
            pk.attention(x, x, x, backend="nki")
