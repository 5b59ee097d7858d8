"""What is prepared for a form serves all of its calls, and holds nothing of any."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import portakern as pk
import portakern_cupy
from portakern._contract.backend import DeclinedError
from portakern._contract.fields import FIELDS, form_of, replace
from portakern._dispatch import find_operation
from portakern_cupy.launch import attention
from portakern_cupy.runtime.gpu import Gpu
from tests.backends.cupy.emulator import emulate
from tests.support import cases
from tests.support.accuracy import assert_same
from tests.support.cases import Shape
from tests.support.checks import check_attention, check_sparse
from tests.support.spies import forget_plans, spy_on

DECODE = Shape((1,), 4, 1, 1, 1500, 32)


@pytest.fixture
def machine():
    with emulate() as machine:
        yield machine


def every_operation(dout, q, k, v, cos, sin, stops):
    options = {"key_range": (0, stops), "backend": "cupy"}
    out, lse = pk.attention(q, k, v, return_lse=True, **options)
    indices = pk.lightning_indexer(q, k, q[..., 0], 5, **options)
    sparse = pk.sparse_attention(q, k, v, indices, return_lse=True, **options)
    return (
        *(out, lse, indices, *sparse),
        *pk.sparse_attention_backward(dout, q, k, v, indices, *sparse, **options),
        *pk.attention_backward(dout, q, k, v, out, lse, **options),
        pk.rope(q, cos, sin, offset=stops[:, 0] % 4, backend="cupy"),
    )


def inputs(machine, rng, kv_len):
    arrays = cases.backward_inputs(rng, DECODE._replace(kv_len=kv_len), "float16")
    stops = rng.integers(kv_len // 2, kv_len, (1, 1))
    return [machine.put(x) for x in (*arrays, *cases.tables(rng, (4, 16)), stops)]


def test_a_growing_cache_is_prepared_for_once(gpu, rng):
    q, k, v = cases.qkv(rng, DECODE, "float16")
    with mock.patch.object(
        attention, "choose_kernel", wraps=attention.choose_kernel
    ) as spy:
        for kv_len in (1, 2, 127, 128, 1500, 3):
            check_attention(
                gpu.target, q, k[:, :, :kv_len], v[:, :, :kv_len], causal=True
            )
    assert spy.call_count == 1
    assert sum("merge_splits" in name for name in gpu.names) == 1


def test_each_call_of_a_form_brings_its_own_scale(gpu, rng):
    shape = DECODE._replace(kv_len=40)
    arrays, indices = cases.qkv(rng, shape, "float16"), cases.key_lists(rng, shape)
    for scale in (0.25, -0.25, 0.125, 0.0):
        check_attention(gpu.target, *arrays, scale=scale)
        check_sparse(gpu.target, *arrays, indices, scale=scale)


def test_each_gpu_is_prepared_for_by_itself(machine):
    machine.dry = True
    x = machine.untouched((1, 1, 64, 32), np.float16)
    pk.attention(x, x, x)
    machine.device.id, machine.device.compute_capability = 1, "75"
    pk.attention(x, x, x)
    machine.device.id = 0
    pk.attention(x, x, x)
    on_tensor_cores = ["<float16," in launch.name for launch in machine.launches]
    assert on_tensor_cores == [True, False, True]


def test_no_array_is_kept(machine, rng):
    made, empty = [], machine.empty

    def note(*arguments):
        made.append(weakref.ref(array := empty(*arguments)))
        return array

    machine.dry, machine.empty = True, note
    arrays = inputs(machine, rng, 1500)
    made += map(weakref.ref, arrays)
    results = every_operation(*arrays)
    assert len(made) > len(arrays) + len(results), "there are workspaces too"
    del arrays, results
    gc.collect()
    assert not any(reference() is not None for reference in made)


def test_neither_earlier_calls_nor_threads_change_a_bit(machine, rng):
    """Threads pause at each launch, with their structs filled in but not yet used."""
    calls = [inputs(machine, rng, kv_len) for kv_len in (1500, 9, 300, 70)]
    calls[1][1] = calls[1][1][..., ::-1]
    expected = []
    for arrays in calls:
        forget_plans()
        expected.append(every_operation(*arrays))
    load = Gpu.load

    def pause_and_load(gpu, kernel):
        time.sleep(0.001)
        return load(gpu, kernel)

    with mock.patch.object(Gpu, "load", pause_and_load), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda arrays: every_operation(*arrays), calls * 2))
    for results, wanted in zip(found, expected * 2, strict=True):
        for actual, one in zip(results, wanted, strict=True):
            assert_same(actual.get(), one.get())


@pytest.mark.parametrize("given", ["q_out", "k_out"])
def test_rope_with_one_destination(machine, rng, given):
    q, k = (machine.put(cases.normal(rng, (1, n, 3, 32), "float16")) for n in (4, 2))
    others = *cases.normal(rng, (2, 32)), *cases.tables(rng, (3, 16))
    with spy_on("cupy") as calls:
        expected = pk.qk_norm_rope(q, k, *others)
    own = q if given == "q_out" else k
    call = replace(calls[0], **{given: own})
    results = portakern_cupy.OPERATIONS["rope"].prepare(form_of(call))(call)
    assert [x is own for x in results] == [own is q, own is k]
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual.get(), wanted.get())


def test_only_real_fields_are_claimed_and_unread_options_are_declined(machine, rng):
    machine.dry = True
    with spy_on("cupy") as calls:
        every_operation(*inputs(machine, rng, 9))
    by_name = {call.name: call for call in calls}
    for name, operation in portakern_cupy.OPERATIONS.items():
        assert set(operation.fields.split()) <= set(FIELDS[type(by_name[name])])

    scoring = {"softcap": 1.0, "mask": calls[0].q}
    for name in "sparse_attention", "sparse_attention_backward", "lightning_indexer":
        for field, value in scoring.items():
            form = form_of(replace(by_name[name], **{field: value}))
            with pytest.raises(DeclinedError, match=f"does not support {field}"):
                find_operation("cupy", form)
