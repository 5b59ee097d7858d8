"""Dropout and learnt biases under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import portakern as pk
from tests.support.cases import Shape, backward_inputs, normal
from tests.support.checks import assert_gradients
from tests.support.spies import spy_on

SHAPE = Shape((2,), 4, 2, 5, 9, 8)
RATE = 0.25


def pull(seed, bias, dout, *inputs, wrap=lambda f: f):
    def attend(q, k, v, bias):
        return pk.attention(q, k, v, bias=bias, dropout=RATE, seed=seed)

    return jax.vjp(wrap(attend), *map(jnp.asarray, (*inputs, bias)))[1](dout)


def natively(function, *inputs):
    with spy_on("numba") as native, spy_on("portable") as portable:
        results = [*map(np.asarray, function(*inputs))]
    assert {call.name for call in native} == {"attention", "attention_backward"}
    assert not portable
    return results


def check(results, seed, bias, *inputs):
    options = {"bias": bias, "dropout": RATE, "seed": int(seed), "return_dbias": True}
    assert_gradients(None, results, *inputs, **options)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["grad", "remat"])
@pytest.mark.parametrize("seed", [np.int32(7), np.uint32(2**32 - 5)], ids=repr)
def test_a_traced_seed(rng, seed, wrap):
    inputs = seed, normal(rng, (1, 4, 5, 9)), *backward_inputs(rng, SHAPE)
    check(natively(jax.jit(lambda *x: pull(*x, wrap=wrap)), *inputs), *inputs)


def test_each_step_of_a_scan_has_its_seed(rng):
    (dout, *inputs), bias = backward_inputs(rng, SHAPE), normal(rng, (5, 9))
    seeds = jax.random.bits(jax.random.key(0), (3,), "uint32")

    def total(q, k, v, bias):
        def step(_, seed):
            return None, pk.attention(q, k, v, bias=bias, dropout=RATE, seed=seed)

        return jax.lax.scan(step, None, seeds)[1]

    for i, seed in enumerate(seeds):
        douts = jnp.zeros((3, *dout.shape)).at[i].set(dout)
        results = natively(lambda x: jax.vjp(total, *inputs, bias)[1](x), douts)
        check(results, seed, bias, dout, *inputs)


@pytest.mark.parametrize("bias_shape", [(5, 9), (2, 1, 1, 9)], ids=str)
@pytest.mark.parametrize(
    "axes",
    [(0, None, 0), (None, None, 0), (0, None, None), (None, 0, None)],
    ids=["seed and data", "data", "seed", "bias"],
)
def test_vmap_equals_a_loop(rng, axes, bias_shape):
    """Each example has its own gradient, also of a bias that they share."""
    seeds, biases = np.int32([3, 4, 5]), normal(rng, (3, *bias_shape))
    stacks = seeds, biases, *backward_inputs(rng, SHAPE._replace(batch=(3, 2)))
    axes = *axes, *axes[-1:] * 3
    pairs = [*zip(stacks, axes, strict=True)]
    given = [x if axis == 0 else x[0] for x, axis in pairs]
    results = natively(jax.jit(jax.vmap(pull, axes)), *given)
    for i in range(3):
        check([x[i] for x in results], *[x[i * (axis == 0)] for x, axis in pairs])


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("batch", [(1, 1), (3, 1), (1, 2), (3, 2)], ids=str)
def test_a_bias_that_broadcasts_along_some_batch_axes(rng, batch, transform):
    inputs = backward_inputs(rng, SHAPE._replace(batch=(3, 2)))
    inputs = jnp.int32(7), normal(rng, (*batch, 4, 1, 9)), *inputs
    check(natively(transform(pull), *inputs), *inputs)


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize(
    ("make", "error"), [(jax.random.key, TypeError), (jax.random.PRNGKey, ValueError)]
)
def test_a_key_is_not_a_seed(make, error, transform):
    x = jnp.ones((8, 4))
    attend = transform(lambda seed: pk.attention(x, x, x, dropout=RATE, seed=seed))
    with pytest.raises(error, match=r"seed=jax.random.bits\(key, dtype='uint32'\)"):
        attend(make(0))
    assert (attend(jax.random.bits(make(0), dtype="uint32")) != 1).any()
