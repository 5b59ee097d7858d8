"""The plan cache: what shares a plan, what never does, and what the cache holds."""

import copy
import enum
import gc
import inspect
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import dask.array as da
import jax.numpy as jnp
import numpy as np
import pytest

import portakern as pk
from portakern._libraries import library_of
from portakern._plans.signature import MOST_PLANS, plans_for
from tests.backends.cupy.emulator import emulate
from tests.support import arguments, oracle
from tests.support.arguments import FUNCTIONS, good_arguments, other_values
from tests.support.cases import Shape, key_lists, normal, qkv
from tests.support.checks import assert_attended
from tests.support.spies import forget_plans, no_new_plans, planning_anew
from tests.support.targets import to_torch

REFUSALS = TypeError, ValueError, pk.BackendError

every_function = pytest.mark.parametrize("function", FUNCTIONS)
every_parameter = pytest.mark.parametrize(
    ("function", "name"),
    [(f, name) for f in FUNCTIONS for name in arguments.parameters(f)],
)


@pytest.fixture(autouse=True)
def _nothing_remembered():
    forget_plans()


def outcome(function, given):
    """Say all that a caller can see of a call."""
    given = copy.deepcopy(given)
    try:
        results = function(**given)
    except REFUSALS as error:
        return repr(error)
    outs = given.get("out") if type(given.get("out")) is tuple else [given.get("out")]
    return [
        (x.shape, x.dtype, x.tobytes(), any(x is out for out in outs))
        for x in (results if type(results) is tuple else [results])
    ]


def lookalikes(value):
    """Yield values, good or bad, that differ from this one in one small way."""
    if isinstance(value, np.ndarray):
        for dtype in ("f8", ">f4", "i4", "u8", bool):
            yield abs(value).astype(dtype)
        yield from (value.tolist(), np.ma.array(value), value[None], value.copy("F"))
        for axis, size in enumerate(value.shape):
            for length in (0, 1, size - 1, size + 1):
                yield value.take(np.arange(length), axis, mode="wrap")
    elif isinstance(value, tuple | list):
        yield from (value[1:], [*value, None])
        for i, item in enumerate(value):
            yield from ((*value[:i], x, *value[i + 1 :]) for x in lookalikes(item))
    elif isinstance(value, int | float):
        yield from (int(value), float(value), bool(value), np.float64(value), [value])


def test_every_operation_is_planned():
    public = [x for x in vars(pk).values() if inspect.isfunction(x)]
    assert [x for x in public if "layout" in arguments.parameters(x)] == FUNCTIONS


@every_parameter
def test_every_argument_reaches_the_result(function, name):
    good = good_arguments(function, name)
    before = outcome(function, good)
    assert isinstance(before, list)
    changed = [
        outcome(function, good | {name: x}) for x in other_values(function, name)
    ]
    assert any(each != before for each in changed)


@every_parameter
def test_no_change_to_one_argument_meets_the_wrong_plan(function, name):
    good = good_arguments(function, name)
    values = [good[name], *other_values(function, name)]
    values += [x for value in values for x in lookalikes(value)]
    calls = [good | {name: value} for value in values]
    with planning_anew():
        expected = [outcome(function, given) for given in calls]
    for order in (slice(None), slice(None, None, -1)):
        forget_plans()
        assert [outcome(function, given) for given in calls[order]] == expected[order]


@pytest.mark.parametrize(
    "function", [x for x in FUNCTIONS if "k" in arguments.parameters(x)]
)
def test_no_option_lets_a_shorter_cache_meet_the_wrong_plan(function):
    """An option may have an entry for each key, or merely as many entries."""
    for given in arguments.every_call(function):
        axis = -3 if given["layout"] == "bshd" else -2
        cache = {n: np.delete(given[n], 0, axis) for n in "kv" if n in given}
        shorter = {
            n: x[..., 1:] for n, x in given.items() if type(x) is np.ndarray and x.ndim
        }
        for change in [{}, *({name: x} for name, x in shorter.items())]:
            outcome(function, given)
            with planning_anew():
                expected = outcome(function, given | change | cache)
            assert outcome(function, given | change | cache) == expected


def test_a_keyword_only_argument_by_position_is_still_refused(rng):
    pk.attention(*qkv(rng), causal=True)
    with pytest.raises(TypeError, match="3 positional"):
        pk.attention(*qkv(rng), True)


def test_a_layout_may_be_an_enum(rng):
    layouts = enum.Enum("Layouts", {"bshd": "bshd"}, type=str)
    q, k, v = qkv(rng, Shape((), 4, 2, 3, 5), layout="bshd")
    pk.attention(q, k, v, layout=layouts.bshd)
    with no_new_plans():
        out = pk.attention(q, k[1:], v[1:], layout=layouts.bshd)
    np.testing.assert_array_equal(out, pk.attention(q, k[1:], v[1:], layout="bshd"))


def test_an_object_that_may_change_is_read_at_every_call(rng):
    class Scale:
        def __float__(self):
            return self.value

    inputs, scale = qkv(rng), Scale()
    for scale.value in (0.5, 0.25):
        expected = pk.attention(*inputs, scale=scale.value)
        np.testing.assert_array_equal(pk.attention(*inputs, scale=scale), expected)


@pytest.fixture(params=["numpy", "torch", "torch-grad", "jax", "dask", "cupy"])
def put(request):
    """Move a NumPy array to each library."""

    def trainable(array):
        return to_torch(array).requires_grad_(
            array.dtype.kind == "f" and array.ndim > 0
        )

    with emulate() if request.param == "cupy" else nullcontext() as machine:
        if machine:
            machine.dry = True
        yield {
            "numpy": np.array,
            "torch": lambda x: to_torch(x.copy()),
            "torch-grad": lambda x: trainable(x.copy()),
            "jax": jnp.array,
            "dask": da.from_array,
            "cupy": machine and machine.put,
        }[request.param]


def moved(put, value, made):
    if isinstance(value, tuple | list):
        return type(value)(moved(put, x, made) for x in value)
    if not isinstance(value, np.ndarray):
        return value
    made.append(put(value))
    return made[-1]


@every_function
def test_every_repeat_finds_its_plan_and_no_plan_keeps_an_array(function, put):
    def make(given):
        made = []
        results = function(**{n: moved(put, x, made) for n, x in given.items()})
        made += results if type(results) is tuple else [results]
        return [weakref.ref(x) for x in made]

    library_of("x", put(np.ones(1)))  # The call that finds an adapter makes no views.
    gc.freeze()  # The search for cycles below need not walk what earlier tests left.
    references, good = [], 0
    for given in arguments.every_call(function):
        with suppress(*REFUSALS):
            references += make(given)
            with no_new_plans():
                references += make(given)
            good += 1
    assert good > len(arguments.parameters(function)) // 2
    if put is not np.array:  # Other libraries make cycles of their own.
        gc.collect()
    assert not [x for x in references if x() is not None]


def test_what_depends_on_the_length_is_checked_at_every_length(rng):
    q, k, v = qkv(rng, Shape((), 1, 1, 4, 6))
    ranged, last = {"causal": True, "key_range": (0, 3)}, np.full((1, 4, 1), 5)
    pk.attention(q, k[:, :4], v[:, :4], **ranged)
    pk.sparse_attention(q, k, v, last)
    with no_new_plans():
        with pytest.raises(ValueError, match="q_offset must be given"):
            pk.attention(q, k, v, **ranged)
        with pytest.raises(ValueError, match="below kv_len, 5"):
            pk.sparse_attention(q, k[:, :5], v[:, :5], last)


@pytest.mark.parametrize("block_size", [(1, 1), (2, 4)], ids=str)
def test_sparse_steps_share_a_plan_as_the_keys_grow(rng, block_size):
    """At first there are as many keys as slots, and fewer than a block holds."""
    q, k, v = qkv(rng, Shape((), 2, 1, 3, 20))
    options = {"block_size": block_size, "causal": True}
    options |= {"bias": normal(rng, (3, 3))} if block_size == (1, 1) else {}

    def step(length, past=0):
        indices = key_lists(rng, Shape((), 2, 1, 3, length), 3, block_size=block_size)
        indices[..., 0] = (length - 1) // block_size[1] + past
        inputs = q, k[:, :length], v[:, :length], indices
        moving = {"q_offset": length - 2, "key_range": (length // 9, length)}
        results = pk.sparse_attention(*inputs, return_lse=True, **options, **moving)
        expected = oracle.sparse_attention(*inputs, **options, **moving)
        assert_attended(None, q, results, expected)

    step(3)
    with no_new_plans():
        for length in 4, 5, 20, 9, 2:
            step(length)
            with pytest.raises(ValueError, match="indices must be below"):
                step(length, past=1)


def test_the_cache_is_bounded():
    x = np.ones((1, 2), np.float32)
    for scale in range(MOST_PLANS + 10):
        pk.attention(x, x, x, scale=scale)
    assert plans_for.cache_info().currsize == MOST_PLANS


def test_threads_share_plans_while_others_are_made_and_dropped(rng):
    q, k, v = qkv(rng, Shape((2,), 2, 1, 1, 40))
    offsets, masks = rng.integers(40, size=(30, 2)), normal(rng, (30, 40)) > -1

    def step(i):
        if i % 50 == 0:
            forget_plans()
        n, options = 5 + i % 30, {"q_offset": offsets[i % 30], "window": (i % 3, 0)}
        keys = k[..., :n, :], v[..., :n, :]
        return pk.attention(q, *keys, mask=masks[i % 30, :n], **options)

    expected = [step(i) for i in range(30)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(step, range(3000)))
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_array_equal(results, expected * 100)
