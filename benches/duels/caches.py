"""Decoding from pages and from 8 bits, beside the same step on a plain cache."""

from dataclasses import replace
from functools import partial

import numpy as np

import portakern as pk
from benches.duels.base import Duel, Side, Sides
from benches.harness import pages
from benches.harness.workload import Array, Inputs, Workload
from benches.peers import attention

_SHORTEST = 100


def ragged_reference(work: Workload, inputs: Inputs, lengths: Array) -> list[Array]:
    """Attend each batch row to as many keys as its length says."""
    rows = []
    for row, length in enumerate(lengths):
        own = {name: inputs[name][row : row + 1, :, :length] for name in "kv"}
        own["q"] = inputs["q"][row : row + 1]
        rows += attention.reference(replace(work, batch=1, kv_len=int(length)), own)
    return [np.concatenate(rows)]


def _paged(work: Workload, backend: str, is_ragged: bool) -> Sides:
    inputs = work.make_inputs()
    shortest = min(_SHORTEST, work.kv_len // 2) if is_ragged else work.kv_len
    lengths = np.linspace(shortest, work.kv_len, work.batch).astype(np.int64)
    lengths = np.random.default_rng(0).permutation(lengths)
    table = pages.shuffled_table(work.batch, work.kv_len)
    pools = [pages.scatter(inputs[name], table, work.layout) for name in "kv"]
    q, offsets = inputs["q"], lengths - work.q_len
    call = partial(pk.attention, q, causal=True, q_offset=offsets, backend=backend)
    return Sides(
        Side.of(partial(call, *pools, block_table=table)),
        {"our call, contiguous": Side.of(partial(call, inputs["k"], inputs["v"]))},
        partial(ragged_reference, work, inputs, lengths),
    )


def _eight_bits(work: Workload, backend: str, dtype: str) -> Sides:
    inputs = work.make_inputs()
    (k, k_scale), (v, v_scale) = (pk.quantize(inputs[name], dtype) for name in "kv")
    call = partial(pk.attention, inputs["q"], backend=backend)

    def reference() -> list[Array]:
        stored = {"k": k * k_scale[..., None], "v": v * v_scale[..., None]}
        return attention.reference(work, inputs | stored)

    plain = Side.of(
        partial(call, inputs["k"], inputs["v"]),
        partial(attention.reference, work, inputs),
    )
    return Sides(
        Side.of(partial(call, k, v, k_scale=k_scale, v_scale=v_scale)),
        {f"our call, {work.dtype} cache": plain},
        reference,
    )


_RAGGED = Workload("attention", 16, 32, 8, 1, 2048, 128, "bfloat16")
_STEP = Workload("attention", 2, 9, 3, 1, 128, 64)
_LONG = Workload("attention", 8, 32, 8, 1, 8192, 128, "bfloat16")

DUELS = [
    Duel("pages of 16, bfloat16", _RAGGED, partial(_paged, is_ragged=True), 0.87),
    Duel("pages of 16, small step", _STEP, partial(_paged, is_ragged=False), 0.87),
    Duel("int8 cache", _LONG, partial(_eight_bits, dtype="int8"), 1.25),
    Duel("float8 cache", _LONG, partial(_eight_bits, dtype="float8_e4m3fn")),
]
