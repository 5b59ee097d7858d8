"""Launch the gradient of a bias or mask."""

from collections.abc import Callable
from functools import lru_cache
from math import prod

from portakern._contract.calls import BackwardCall
from portakern._contract.dtypes import Array
from portakern_cupy.jobs import BackwardInputs, BiasGradientJob, TileGrid
from portakern_cupy.launch.operands import prepare_tensor, sizes_of
from portakern_cupy.launch.sums import add_splits
from portakern_cupy.launch.tiling import (
    BIAS_GRADIENT_WIDTH,
    Variant,
    choose_kernel,
    count_splits,
)
from portakern_cupy.runtime.gpu import Hardware
from portakern_cupy.runtime.queue import LaunchQueue, ceil_div


def prepare_bias_gradient(
    hardware: Hardware, form: BackwardCall, element: str
) -> Callable[[LaunchQueue, BackwardInputs, Array], None]:
    """The function that it returns must follow the dq kernel, which refines lse."""
    sizes, result = sizes_of(form), form.results[3]
    describe, dims = prepare_tensor(result), (BIAS_GRADIENT_WIDTH,) * 2
    tiling, kernel, wave_blocks = choose_kernel(
        hardware, "attention_dbias", element, dims, 64, Variant.TRAINING
    )
    q_heads, query_tiles = form.q.shape[1], ceil_div(sizes.q_len, tiling.rows)

    def find(queue: LaunchQueue, inputs: BackwardInputs, dbias: Array) -> None:
        batch, heads, queries, keys = shape = dbias.shape
        key_tiles = ceil_div(inputs.shape.kv_len, tiling.step)
        grid = sizes.batch, q_heads, query_tiles, key_tiles
        owned = [1 if own == 1 else n for own, n in zip(shape, grid, strict=True)]
        summed = [n if own == 1 else 1 for own, n in zip(shape, grid, strict=True)]
        tiles, terms = prod(owned), prod(summed)
        splits = _count_splits(tiles, wave_blocks, min(terms, wave_blocks))
        parts = out = describe(dbias)
        if splits > 1:
            rows = batch * splits, heads, queries
            parts = queue.workspace(rows, keys, result.dtype)
        job = BiasGradientJob(
            *(inputs, parts, TileGrid(*owned), TileGrid(*summed)),
            *(terms, queries, keys, tiles, splits),
        )
        queue.launch(kernel, tiles * splits, tiling.threads, job)
        if splits > 1:
            add_splits(queue, parts, splits, out, shape, result.dtype)

    return find


@lru_cache(maxsize=1024)
def _count_splits(tiles: int, wave_blocks: int, most: int) -> int:
    """It stops short of seven waves, which bounds the partial sums."""
    return count_splits(tiles, wave_blocks, range(2, most + 1))
