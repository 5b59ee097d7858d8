"""Decoding steps under ``jax.jit``, in JAX's own layout. Each waits for its result."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import portakern as pk
from benches.duels.base import Duel, Side, Sides
from benches.harness.workload import Array, Workload
from benches.peers import attention


def _side(call: Callable[[], object]) -> Side:
    return Side.of(call)._replace(results=lambda: [np.asarray(call()).swapaxes(1, 2)])


def _compiled(attend: Callable[..., object], inputs: list[Array]) -> Side:
    step, arrays = jax.jit(attend), [*map(jax.numpy.asarray, inputs)]
    return _side(lambda: step(*arrays).block_until_ready())


def _sides(work: Workload, backend: str, beside_jax: bool) -> Sides:
    inputs = work.make_inputs()
    arrays = [inputs[name].swapaxes(1, 2).copy() for name in "qkv"]
    attend = partial(pk.attention, layout="bshd", backend=backend)
    if beside_jax:
        other = {"jax.nn, jitted": _compiled(jax.nn.dot_product_attention, arrays)}
    else:
        other = {"our call on NumPy": _side(partial(attend, *arrays))}
    reference = partial(attention.reference, work, inputs)
    return Sides(_compiled(attend, arrays), other, reference)


DUELS = [
    Duel(
        "long decode under jax.jit",
        Workload("attention", 1, 16, 4, 1, 4096, 128),
        partial(_sides, beside_jax=False),
        0.75,
    ),
    Duel(
        "short decode under jax.jit",
        Workload("attention", 1, 16, 4, 1, 128, 128),
        partial(_sides, beside_jax=True),
        1,
    ),
]
