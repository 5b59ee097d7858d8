"""Requests packed into one call, beside the same memory taken as batches.

Key ranges are made beforehand, as a model makes them once for all its layers.
"""

from dataclasses import replace
from functools import partial

import numpy as np

import portakern as pk
from benches.duels.base import Duel, Side, Sides
from benches.duels.caches import ragged_reference
from benches.harness import pages
from benches.harness.workload import Array, Workload
from benches.peers import attention


def _packed(*batches: Array) -> Array:
    """Lay the tokens of "bshd" batches end to end."""
    tokens = [x.reshape(-1, *x.shape[2:]) for x in batches]
    return tokens[0] if len(tokens) == 1 else np.concatenate(tokens)


def _decode(work: Workload, backend: str) -> Sides:
    inputs, sequences = work.make_inputs(), np.arange(work.batch + 1)
    batches = [work.in_layout(inputs[name]) for name in "qkv"]
    ranges = pk.packed_key_range(
        sequences * work.q_len, sequences * work.kv_len, causal=True
    )
    call = partial(pk.attention, layout="bshd", backend=backend)
    batched = partial(call, *batches, causal=True)
    side = Side.of(batched)._replace(results=lambda: [_packed(batched())])
    return Sides(
        Side.of(partial(call, *map(_packed, batches), key_range=ranges)),
        {"our call on a batch": side},
        lambda: [_packed(work.in_layout(attention.reference(work, inputs)[0]))],
    )


def _mixed(work: Workload, backend: str) -> Sides:
    """The first request is a prompt. The others decode, with half the keys or more."""
    prompt_work = replace(work, batch=1, kv_len=work.q_len, causal=True)
    step_work = replace(work, batch=work.batch - 1, q_len=1)
    prompt, steps = prompt_work.make_inputs(), step_work.make_inputs()
    lengths = np.linspace(work.kv_len // 2, work.kv_len, work.batch - 1).astype(int)
    table = pages.shuffled_table(work.batch, work.kv_len)
    unused = [(0, 0), (0, 0), (0, work.kv_len - work.q_len), (0, 0)]
    caches = (np.concatenate([np.pad(prompt[x], unused), steps[x]]) for x in "kv")
    k, v = (pages.scatter(cache, table, "bshd") for cache in caches)
    queries = [work.in_layout(x["q"]) for x in (prompt, steps)]
    call = partial(pk.attention, k=k, v=v, layout="bshd", backend=backend)

    k_lengths = np.array([work.q_len, *lengths])
    counts = pages.count_pages(k_lengths)
    flat_table = table[np.arange(table.shape[1]) < counts[:, None]]
    ranges = pk.packed_key_range(
        np.cumsum([0, work.q_len, *[1] * len(lengths)]),
        np.cumsum([0, *counts]) * pages.PAGE_SIZE,
        causal=True,
        k_lengths=k_lengths,
    )
    prompt_table, step_table, offsets = table[:1, : counts[0]], table[1:], lengths - 1

    def apart() -> tuple[Array, Array]:
        return (
            call(queries[0], block_table=prompt_table, causal=True, q_offset=0),
            call(queries[1], block_table=step_table, causal=True, q_offset=offsets),
        )

    def reference() -> list[Array]:
        results = attention.reference(prompt_work, prompt)
        results += ragged_reference(step_work, steps, lengths)
        return [_packed(*map(work.in_layout, results))]

    ours = partial(call, _packed(*queries), block_table=flat_table, key_range=ranges)
    side = Side.of(apart)._replace(results=lambda: [_packed(*apart())])
    return Sides(Side.of(ours), {"our two calls apart": side}, reference)


_DECODE = Workload("attention", 16, 32, 8, 1, 1024, 128, layout="bshd")
_MIXED = Workload("attention", 16, 32, 8, 1024, 2048, 128, layout="bshd")

DUELS = [
    Duel("packed decode", _DECODE, _decode, 0.87),
    Duel("packed prompt and steps", _MIXED, _mixed, 0.87),
    Duel(
        "packed prompt and steps, bfloat16",
        replace(_MIXED, dtype="bfloat16"),
        _mixed,
        0.87,
    ),
]
