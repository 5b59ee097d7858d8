"""The derivatives that JAX is given in forward mode, and transposes for itself."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from portakern._contract.calls import Results
from portakern._contract.dtypes import Array
from portakern._libraries.formulas import merge_tangents
from portakern._portable import softmax


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def constant(array: Array, refusal: str) -> Array:
    return array


@partial(constant.defjvp, symbolic_zeros=True)
def _refuse_tangent(refusal: str, primals: Results, tangents: Results) -> Results:
    if not isinstance(tangents[0], SymbolicZero):
        raise TypeError(refusal)
    return primals[0], tangents[0]


@jax.custom_jvp
def merge(outs: Results, lses: Results, sinks: Array | None) -> Results:
    return softmax.merge(jnp, outs, lses, sinks)


@merge.defjvp
def _merge_with_tangents(primals: Any, tangents: Any) -> tuple[Results, Results]:
    # The backward pass then keeps only the parts, and no widened copy of each.
    linear = jax.checkpoint(partial(merge_tangents, jnp), prevent_cse=False)
    return merge(*primals), linear(*primals, tangents)
