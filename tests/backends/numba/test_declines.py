"""A compiler or a machine that the back end cannot use gives a declined call."""

import sys
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest

import portakern as pk
from portakern import _dispatch
from portakern_numba import jobs
from portakern_numba.runtime import host, loading
from tests.support.spies import forget_plans

X, COS = np.ones((4, 8), np.float32), np.full((4, 4), 2, np.float32)


@pytest.fixture
def unloaded(monkeypatch):
    """Be as before the first call, and leave no failure behind."""

    def forget():
        forget_plans()
        for function in (loading.load_kernel, loading.load_sharing, host.require_host):
            function.cache_clear()

    monkeypatch.setattr(loading, "_loaded", {})
    monkeypatch.setattr(loading, "_failed", {})
    monkeypatch.setattr(_dispatch, "_reported", set())
    forget()
    yield
    forget()


@pytest.fixture
def uncached(unloaded, monkeypatch, tmp_path):
    monkeypatch.setenv("PORTAKERN_CACHE_DIR", str(tmp_path))


def check_declined(reason):
    """Return the error that a call which names the back end gets."""
    with pytest.warns(pk.FallbackWarning, match=reason) as caught:
        outs = [pk.rope(X, COS, 0 * COS) for _ in range(2)]
    assert len(caught) == 1
    np.testing.assert_array_equal(outs, 2)
    with pytest.raises(pk.BackendError, match=reason) as raised:
        pk.rope(X, COS, 0 * COS, backend="numba")
    return raised.value


@pytest.mark.usefixtures("uncached")
def test_a_changed_internal_of_numba_is_met_only_once(monkeypatch):
    import numba.core.typeinfer

    monkeypatch.delattr(numba.core.typeinfer.TypeInferer, "seed_argument")
    monkeypatch.setattr(loading, "_compile", mock.Mock(wraps=loading._compile))
    error = check_declined(f"Numba {numba.__version__} .*seed_argument")
    assert "seed_argument" in str(error.__cause__)
    assert loading._compile.call_count == 1


@pytest.mark.usefixtures("unloaded")
@pytest.mark.parametrize("name", ["add_symbol", "create_mcjit_compiler"])
def test_a_changed_llvmlite(monkeypatch, name):
    monkeypatch.delattr(llvm, name)
    check_declined(f"llvmlite .*AttributeError.*{name}")


@pytest.mark.usefixtures("unloaded")
def test_code_that_lacks_a_function_is_not_called(monkeypatch):
    monkeypatch.setattr(llvm.ExecutionEngine, "get_function_address", lambda *_: 0)
    check_declined("lacks one of")


@pytest.mark.usefixtures("uncached")
def test_code_that_needs_the_runtime_of_numba_is_not_kept(monkeypatch, tmp_path):
    from portakern_numba.runtime import entry

    def begin(*arguments):
        builder, parameters = real_begin(*arguments)
        entry.call_llvm(builder, "NRT_new_hook", entry.WORD)
        return builder, parameters

    real_begin = entry._begin
    monkeypatch.setattr(entry, "_begin", begin)
    check_declined("needs NRT_new_hook")
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("unloaded")
def test_a_lack_of_memory_is_not_held_against_the_compiler():
    with (
        mock.patch.object(loading, "cached", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        pk.rope(X, COS, 0 * COS)
    np.testing.assert_array_equal(pk.rope(X, COS, 0 * COS, backend="numba"), 2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("import llvmlite.binding as b; del b.get_process_triple", "AttributeError"),
        (
            "sys.modules['numba.core.types'] = object()",
            r"Numba \d.* be imported",
        ),
    ],
    ids=["llvmlite", "numba"],
)
def test_an_import_may_fail_in_any_way(python, tmp_path, change, reason):
    script = f"""
        import sys, numpy as np, pytest, portakern as pk
        {change}

        x = np.ones((2, 4))
        with pytest.warns(pk.FallbackWarning, match={reason!r}):
            print(pk.attention(x, x, x).sum())
    """
    assert python(script, PORTAKERN_CACHE_DIR=str(tmp_path)) == "8.0\n"


@pytest.mark.usefixtures("unloaded")
@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (host, "TARGET", host.TARGET._replace(triple="i686-pc-linux-gnu"), "64-bit"),
        (host, "TARGET", host.TARGET._replace(triple="armv7l-linux-gnu"), "64-bit"),
        (host, "sys", mock.Mock(sys, maxsize=2**31 - 1), "64-bit Python"),
        (host, "sys", mock.Mock(sys, maxsize=2**63, byteorder="big"), "little-endian"),
        (jobs, "TUPLE_ITEMS", jobs.TUPLE_ITEMS - 8, "cannot read the arrays"),
        (jobs, "ARRAY_DATA", jobs.ARRAY_DATA + 16, "cannot read the arrays"),
        (jobs, "ARRAY_SHAPE", jobs.ARRAY_STRIDES, "cannot read the arrays"),
        (jobs, "DTYPE_ITEMSIZE", jobs.DTYPE_ITEMSIZE - 8, "cannot read the arrays"),
    ],
    ids=["x86", "arm", "x32", "big-endian", "tuple", "header", "shape", "dtype"],
)
def test_a_host_that_the_kernels_would_misread(monkeypatch, owner, name, value, reason):
    monkeypatch.setattr(owner, name, value)
    check_declined(reason)
    with mock.patch.object(_dispatch, "MODULES", {"numba": "portakern_numba"}):
        assert not pk.available_backends()
