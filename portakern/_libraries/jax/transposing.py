"""Let ``jax.linear_transpose`` through a callback, which it would refuse.

JAX's own ``linear_call`` cannot be mapped, so this is a primitive that holds a program.
"""

# mypy: allow-untyped-calls

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from portakern._contract.dtypes import Array

Function = Callable[..., Sequence[Array]]

_CALL = Primitive("portakern_transposable")
_CALL.multiple_results = True


def call_transposably(run: Function, replay: Function, *arrays: Array) -> Any:
    """Return ``run(*arrays)``. `replay` computes the same in array code."""
    return _CALL.bind(*arrays, program=jax.make_jaxpr(run)(*arrays), replay=replay)


def _evaluate(*arrays: Array, program: Any, replay: Function) -> Any:
    return jaxpr_as_fun(program)(*arrays)


def _map(arrays: Any, axes: Any, *, program: Any, replay: Function) -> Any:
    run, replay = (jax.vmap(f, tuple(axes)) for f in (jaxpr_as_fun(program), replay))
    results = call_transposably(run, replay, *arrays)
    return results, [0] * len(results)


def _transpose(cotangents: Any, *arrays: Any, program: Any, replay: Function) -> Any:
    linear = {i: x.aval for i, x in enumerate(arrays) if ad.is_undefined_primal(x)}

    def of_linear(varied: dict[int, Array]) -> list[Array]:
        return list(replay(*(varied.get(i, x) for i, x in enumerate(arrays))))

    zeros = {i: jnp.zeros(x.shape, x.dtype) for i, x in linear.items()}
    (found,) = jax.vjp(of_linear, zeros)[1]([*map(ad.instantiate_zeros, cotangents)])
    return [found.get(i) for i in range(len(arrays))]


_CALL.def_impl(_evaluate)
_CALL.def_effectful_abstract_eval(
    lambda *_, program, replay: (program.out_avals, program.effects)
)
mlir.register_lowering(_CALL, mlir.lower_fun(_evaluate, multiple_results=True))
batching.primitive_batchers[_CALL] = _map
ad.primitive_transposes[_CALL] = _transpose
