"""Kernels apply offsets and bounds on the device themselves, whatever their values."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest

import portakern as pk
from portakern._contract.calls import Origin
from portakern._contract.fields import form_of, replace
from portakern_cupy import OPERATIONS
from tests.backends.cupy.emulator import emulate
from tests.backends.cupy.emulator.machine import DeviceArray, Namespace
from tests.support import cases, oracle
from tests.support.accuracy import assert_rows_close, assert_same, tolerance
from tests.support.cases import Shape
from tests.support.checks import check_attention, check_backward, check_indexer
from tests.support.spies import spy_on

DTYPES = ["int32", "int64"]


def extremes(dtype):
    """Values that overflow in a sum, or that look small when cut to 32 bits."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [low, low + 1, high - 1, high, -(2**30), 2**30, -3, 0, 5]
    if dtype == "int64":
        values += [2**32 + 5, 5 - 2**32, 2**61, -(2**61), 2**62]
    return np.array(values, dtype)


class ArrayCodeError(AssertionError):
    pass


@contextmanager
def without_array_code():
    """Refuse whatever would launch one of CuPy's own kernels, or copy."""
    methods = "__array_ufunc__", "__array_function__", "__setitem__", "astype", "copy"
    refused = [(DeviceArray, name) for name in (*methods, "get")]
    with ExitStack() as stack:
        for owner, name in (
            *refused,
            (Namespace, "__getattr__"),
            (Namespace, "asarray"),
        ):
            refuse = mock.Mock(side_effect=ArrayCodeError(name))
            stack.enter_context(mock.patch.object(owner, name, refuse))
        yield


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_decoding_step_launches_only_the_kernels(rng, dtype):
    q, k, v = cases.qkv(rng, Shape((3,), 4, 2, 1, 100, 32), "float16")
    cos, sin = cases.tables(rng, (100, 16))
    lengths = np.array([99, 40, 7], dtype)
    host = q, k, v, cos, sin, lengths, lengths[:, None] // 4, lengths[:, None] + 1

    def step(library, q, k, v, cos, sin, lengths, starts, stops):
        options = {"q_offset": lengths, "key_range": (starts, stops), "causal": True}
        q = library.rope(q, cos, sin, offset=lengths)
        library.lightning_indexer(q, k, q[..., 0], 8, **options)
        return library.attention(q, k, v, window=(50, 0), **options)

    with emulate() as machine:
        arrays = [machine.put(x) for x in host]
        with without_array_code():
            first, second = step(pk, *arrays), step(pk, *arrays)
            with pytest.raises(ArrayCodeError):  # Other dtypes are converted first.
                pk.rope(arrays[0], *arrays[3:5], offset=arrays[5].view(f"u{dtype}"))
    assert machine.kernels() == 2 * [
        "rope",
        "indexer_scores",
        "indexer_top_k",
        "attention",
    ]
    assert_same(second.get(), first.get())
    assert_rows_close(first.get(), step(oracle, *host)[0], 4e-3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [(None, 0), (2, None), (3, 1), (2**30, 2**30)])
def test_any_q_offset(gpu, rng, dtype, window):
    offsets = extremes(dtype)
    inputs = cases.backward_inputs(rng, Shape((len(offsets),), 1, 1, 3, 9, 32))
    check_attention(gpu.target, *inputs[1:], window=window, q_offset=offsets)
    check_backward(gpu.target, *inputs, window=window, q_offset=offsets)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_pair_of_bounds(gpu, rng, dtype):
    starts, stops = np.meshgrid(extremes(dtype), extremes(dtype))
    shape = Shape((len(starts),), 1, 1, len(starts), 9, 32)
    inputs, options = cases.backward_inputs(rng, shape), {"key_range": (starts, stops)}
    check_attention(gpu.target, *inputs[1:], **options)
    check_backward(gpu.target, *inputs, **options)
    check_indexer(gpu.target, *cases.indexer_inputs(rng, shape), 4, **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_rope_offset(gpu, rng, dtype):
    offsets, rows = extremes(dtype), 8
    x, tables = cases.normal(rng, (len(offsets), 2, 5, 8)), cases.tables(rng, (rows, 2))
    out = gpu.target.run(pk.rope, x, *tables, offset=offsets, rotary_dim=4)

    positions = offsets.astype(object)[:, None] + range(5)
    inside = (positions >= 0) & (positions < rows)
    positions = np.where(inside, positions, 0).astype(int)
    expected = oracle.rope(x, *tables, positions=positions, rotary_dim=4).swapaxes(1, 2)
    out = out.swapaxes(1, 2)
    assert inside.sum() == 2 + 5 + 3
    assert_rows_close(out[inside], expected[inside], tolerance(gpu.target, "float32"))
    assert np.isnan(out[~inside][..., :4]).all()
    assert_same(out[..., 4:], x.swapaxes(1, 2)[..., 4:])


@pytest.mark.parametrize("as_arrays", [False, True])
def test_a_part_of_a_call_counts_from_its_origin(gpu, rng, as_arrays):
    q, k, v = cases.qkv(rng, Shape((2,), 2, 1, 30, 50, 32))
    options = {"window": (12, 1), "q_offset": 9, "key_range": (11, 37)}
    if as_arrays:
        bounds = np.array([[11], [22]]), np.array([[37], [45]])
        options |= {"q_offset": np.array([9, 17]), "key_range": bounds}
    with spy_on("cupy") as calls:
        gpu.target.run(pk.attention, q, k, v, **options)

    parts = map(gpu.target.put, (q[:, :, 7:], k[:, :, 20:], v[:, :, 20:]))
    origin = Origin(first_query=7, first_key=20)._asdict()
    part = replace(calls[0], **dict(zip("qkv", parts, strict=True)), **origin)
    out, _ = OPERATIONS["attention"].prepare(form_of(part))(part)
    expected, _ = oracle.attention(q, k, v, mask=np.arange(50) >= 20, **options)
    limit = tolerance(gpu.target, "float32")
    assert_rows_close(gpu.target.get(out), expected[:, :, 7:], limit)
