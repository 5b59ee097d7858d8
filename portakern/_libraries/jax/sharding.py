"""What a traced array's type says of the devices that it will lie on."""

from typing import TypeVar

import jax
import jax.numpy as jnp

from portakern._contract.dtypes import Array

Tree = TypeVar("Tree")


def is_spread(array: Array) -> bool:
    """Say whether an array may lie on several devices, outside ``shard_map``."""
    mesh = jax.typeof(array).sharding.mesh
    return any(n > 1 and axis not in mesh.manual_axes for axis, n in mesh.shape.items())


def count_devices(arrays: dict[str, Array]) -> int:
    """Count this process's devices that will compute on these arrays."""
    sizes = [jax.typeof(array).sharding.mesh.size for array in arrays.values()]
    return min(max(1, *sizes), jax.local_device_count())


def vary_like(arrays: Tree, others: dict[str, Array]) -> Tree:
    """Tell ``shard_map`` that `arrays` differ between devices wherever `others` do.

    It sums the gradient of what devices share, and cannot see into a kernel. JAX has
    renamed its own calls for this, so choose between equals instead, which XLA drops.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return arrays
    choice = jnp.stack([x[..., :0].all() for x in others.values()]).all()
    varying: Tree = jax.tree.map(lambda x: jax.lax.select(choice, x, x), arrays)
    return varying
