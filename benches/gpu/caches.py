"""Put a decoding step's keys and values into shuffled pages, and into 8 bits."""

from typing import NamedTuple

import numpy as np

import portakern as pk
from benches.harness.workload import Array, Inputs


class Storage(NamedTuple):
    """How k and v are kept. By default, they stay as they are."""

    page_size: int | None = None
    eight_bits: str | None = None
    packed: bool = False  # The batch becomes one call, with one flat table.

    def store(self, inputs: Inputs) -> tuple[Inputs, Inputs]:
        """Return our arguments, and contiguous floats that mean the same."""
        ours, plain = dict(inputs), dict(inputs)
        if self.eight_bits:
            for name in "kv":
                values, scale = pk.quantize(inputs[name], self.eight_bits)
                ours[name], ours[f"{name}_scale"] = values, scale
                products = values.astype(np.float32) * scale[..., None]
                plain[name] = products.astype(inputs[name].dtype)
        if self.page_size:
            ours |= _paged(ours, self.page_size)
        if self.packed:
            batch, _, kv_len, _ = inputs["k"].shape
            starts = np.arange(batch, dtype=np.int32) * kv_len
            ours["q"] = ours["q"].swapaxes(0, 2)[0]
            ours["block_table"] = ours["block_table"].ravel()
            ours["key_range"] = np.stack([starts, starts + kv_len])
        return ours, plain

    def unpack(self, result: Array) -> Array:
        return result[None].swapaxes(0, 2) if self.packed else result


def _paged(inputs: Inputs, page_size: int) -> Inputs:
    batch, heads, kv_len, _ = inputs["k"].shape
    pages = batch * kv_len // page_size
    table = np.random.default_rng(0).permutation(pages).astype(np.int32)
    pools = {"block_table": table.reshape(batch, -1)}
    for name in inputs.keys() & {"k", "v", "k_scale", "v_scale"}:
        tail = inputs[name].shape[3:]
        cut = inputs[name].reshape(batch, heads, -1, page_size, *tail).swapaxes(1, 2)
        pools[name] = cut.reshape(pages, heads, page_size, *tail)[np.argsort(table)]
    return pools
