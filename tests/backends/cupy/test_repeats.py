"""A repeated call skips its plan and its jobs, if only addresses have changed."""

from unittest import mock

import numpy as np
import pytest

import portakern as pk
from portakern._dispatch import Route
from portakern_cupy.runtime.program import Program
from tests.backends.cupy.emulator import emulate
from tests.support import cases
from tests.support.accuracy import assert_same
from tests.support.cases import Shape
from tests.support.spies import forget_plans

SHAPE = Shape((2,), 4, 1, 1, 300, 32)


@pytest.fixture
def machine():
    with emulate() as machine:
        machine.current = machine.device.id
        yield machine


def counting(owner, name):
    return mock.patch.object(
        owner, name, autospec=True, side_effect=getattr(owner, name)
    )


def shifted(x):
    """Copy an array to an address that suits its elements, but no vector."""
    moved = np.empty(x.size + 1, x.dtype)[1:].reshape(x.shape)
    moved[...] = x
    return moved


def variants(machine, rng):
    """Yield calls on new values, many of which differ from the first in one thing."""
    q, k, v = cases.qkv(rng, SHAPE, "float16")
    put, offsets = machine.put, rng.integers(200, size=2)
    same = put(k)
    yield (put(q), same, same), {}
    yield (put(q), put(k), put(v)), {}
    yield (put(q), put(shifted(k)), put(v)), {}
    yield (put(q), put(k[:, :, ::-1]), put(v)), {}
    yield (put(q), put(k[:, :, 1:]), put(v[:, :, 1:])), {}
    yield (put(q.view("int16")[..., ::-1].copy().view("float16")), put(k), put(v)), {}
    yield [put(np.stack([x, -x], 1)[:, ::-1]) for x in (q, k, v)], {}
    yield [put(x[0, 0]) for x in (q, k, v)], {}
    yield [put(x.swapaxes(1, 2)) for x in (q, k, v)], {"layout": "bshd"}
    for options in (
        {"scale": 0.5},
        {"scale": 0.25},
        {"return_lse": True},
        {"key_range": (5, 100)},
        {"key_range": (5, 101)},
        {"key_range": (5, put(100 + offsets[:, None]))},
        {"causal": True, "q_offset": put(offsets)},
        {"causal": True, "q_offset": put(offsets.astype("int16"))},
        {"causal": True, "q_offset": offsets},
        {"causal": True, "q_offset": offsets.tolist()},
        {"out": put(q)},
    ):
        yield (put(q), put(k), put(v)), options


def test_a_repeat_gives_the_bits_of_a_first_call(machine):
    def results(seed, before=lambda: None):
        for arrays, options in variants(machine, np.random.default_rng(seed)):
            before()
            found = pk.attention(*arrays, **options)
            yield from found if type(found) is tuple else (found,)

    expected = [*results(1, forget_plans)]
    forget_plans()
    kept = [*results(0)]
    for actual, wanted, earlier in zip(results(1), expected, kept, strict=True):
        assert_same(actual.get(), wanted.get())
        assert actual.strides == wanted.strides
        assert not np.shares_memory(actual, earlier)


@pytest.mark.parametrize("name", ["scale", "softcap", "dropout"])
@pytest.mark.parametrize("is_in_q", [False, True])
def test_a_number_in_an_array_is_read_at_every_call(machine, rng, name, is_in_q):
    q, k, v = map(machine.put, cases.qkv(rng, SHAPE, "float16"))
    number = q[0, 0, 0, 0, ...] if is_in_q else machine.put(np.zeros(()))
    machine.dry = True
    with counting(Route, "execute") as runs:
        for value in (0.5, 0.25):
            number[...] = value
            pk.attention(q, k, v, seed=1, **{name: number})
    assert [getattr(x.args[1].scoring, name) for x in runs.mock_calls] == [0.5, 0.25]


def test_a_new_machine_inherits_no_replay(machine, rng):
    """With a GPU, the emulated tests and the real ones share a process."""
    arrays = cases.qkv(rng, SHAPE, "float16")
    machine.dry = True
    pk.attention(*map(machine.put, arrays))
    with emulate() as other:
        other.dry = True
        pk.attention(*map(other.put, arrays))
    assert other.kernels() == machine.kernels()


@pytest.mark.parametrize(
    ("given", "current", "plans"), [(False, 0, 1), (True, 0, 3), (False, 1, 3)]
)
def test_what_a_repeat_skips(machine, rng, given, current, plans):
    machine.dry, machine.current = True, current
    with counting(Route, "execute") as runs, counting(Program, "__init__") as links:
        for _ in range(3):
            q, k, v = map(machine.put, cases.qkv(rng, SHAPE, "float16"))
            pk.attention(q, k, v, out=q.copy() if given else None)
    assert (runs.call_count, links.call_count) == (plans, 1)


def test_a_repeat_still_notices_a_place_that_overlaps(machine, rng):
    q = machine.put(cases.normal(rng, (65, 32), "float16"))
    tables = [*map(machine.put, cases.tables(rng, (64, 16)))]
    apart = pk.rope(q[:-1], *tables, out=q.copy()[1:])
    assert_same(pk.rope(q[:-1], *tables, out=q[1:]).get(), apart.get())
