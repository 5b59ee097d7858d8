"""Bound the instructions that a call traces, and decline it before it is compiled.

Loops unroll, so tracing a long call to count them would take minutes. The numbers here
are those of the kernels' loops, for both cores together. Tests hold them to the count.
"""

from math import prod

import numpy as np

from portakern._contract.backend import DeclinedError
from portakern._contract.calls import AttentionCall, BackwardCall, KeyedCall, RopeCall
from portakern._contract.dtypes import dtype_name
from portakern_nki.kernels.attention import count_blocks, section_length
from portakern_nki.kernels.indexer import RESIDENT_KEYS
from portakern_nki.kernels.rope import heads_at_once
from portakern_nki.kernels.spans import KEY_TILE, Spans
from portakern_nki.kernels.tiles import BANK, PARTITIONS
from portakern_nki.kernels.top_k import CHUNK
from portakern_nki.launch.rows import Rows
from portakern_nki.launch.spans import is_fixed

MAX_INSTRUCTIONS = 5_000_000  # the lowest limit that neuronx-cc reports for a graph


def check_size(instructions: int) -> None:
    # The message leaves out the size, so that a growing cache warns only once.
    if instructions > MAX_INSTRUCTIONS:
        raise DeclinedError(
            f"its kernels may unroll to more than the {MAX_INSTRUCTIONS:,} "
            "instructions that Neuron's compiler takes; pass fewer batch rows, heads "
            "or tokens at once"
        )


def attention_size(call: AttentionCall, rows: Rows, spans: Spans, parts: int) -> int:
    sums = _sums_size(call, rows, spans, call.kv.value_dim)
    per_tile = 16 + 15 * (call.sinks is not None) + 45 * (parts - 1)
    tiles = _heads(call, rows) * len(spans)
    return sums + tiles * per_tile + _visibility_size(call, rows, spans)


def backward_size(call: BackwardCall, rows: Rows, spans: Spans, resums: bool) -> int:
    dims = call.q.shape[3], call.kv.value_dim
    (strips, value_strips), (banks, value_banks) = (
        [_ceil(dim, size) for dim in dims] for size in (PARTITIONS, BANK)
    )
    terms = 1 if dtype_name(call.q) == "float32" else 2
    step = 20 + _scoring_size(call) + strips + 3 * value_strips + 3 * terms + banks
    step += 3 * (call.scoring.softcap is not None) + 9 * (call.addend is not None)
    per_block = 2 * value_banks + (2 * terms + 1) * banks + terms
    # A step takes all of a key tile, and the last may be short.
    kv_len = call.kv.kv_len
    whole = tuple(
        (start - start % KEY_TILE, min(stop + -stop % KEY_TILE, kv_len), 0, 0)
        for start, stop, _, _ in spans
    )
    per_head = _runs(spans, KEY_TILE) * step + _runs(whole, PARTITIONS) * per_block
    per_head += len(spans) * (20 + banks)
    per_cache = _ceil(kv_len, KEY_TILE) * (16 + 2 * (strips + value_strips))
    per_cache += _ceil(kv_len, PARTITIONS) * (
        12 + banks + value_banks + strips + value_strips
    )

    size = _heads(call, rows) * per_head + _visibility_size(call, rows, spans)
    size += call.q.shape[0] * call.kv.kv_heads * per_cache
    if call.addend is not None:  # Its tiles that no step visits are zeroed.
        *planes, q_len, kv_len = rows.folded_shape(call.results[3].shape)
        size += 4 * prod(planes) * _ceil(q_len, PARTITIONS) * _ceil(kv_len, KEY_TILE)
    return int(size + (_sums_size(call, rows, spans, 0) if resums else 0))


def indexer_size(call: KeyedCall, spans: Spans, top_k: int) -> int:
    batch, q_heads, _, dim = call.q.shape
    strips, group = _ceil(dim, PARTITIONS), q_heads // call.kv.kv_heads
    tiles, residents, chunks = (
        sum(_ceil(stop - start, size) for start, stop, _, _ in spans)
        for size in (KEY_TILE, RESIDENT_KEYS, CHUNK)
    )
    size = tiles * (2 + 5 * strips + group * (3 + strips))
    size += residents * (8 + group * (3 + 2 * strips))
    size += chunks * (4 + 3 * _ceil(top_k, 8))
    size += len(spans) * (12 + 2 * _ceil(top_k, BANK))
    return int(batch * call.kv.kv_heads * size)


def rope_size(call: RopeCall, joined: bool) -> int:
    batch, _, seq, dim = call.q.shape
    tiles = _ceil(batch * seq, PARTITIONS) if joined else batch * _ceil(seq, PARTITIONS)
    size = 0
    for x, weight, _ in call.parts:
        heads = x.shape[1]
        at_once = heads_at_once(dim, 1 if weight is None else weight.shape[0] // dim)
        size += tiles * (6 + _ceil(heads, at_once) * (8 if weight is None else 15))
        # An idle core zeroes its copy of the result.
        spare = _ceil(batch * seq * heads, PARTITIONS) * _ceil(dim, BANK)
        size += 3 + (spare if tiles == 1 else 0)
    return size


def _sums_size(call: KeyedCall, rows: Rows, spans: Spans, value_dim: int) -> int:
    """Bound what both forward kernels do before they finish a tile of queries."""
    dim, heads = call.q.shape[3], _heads(call, rows)
    strips, banks = _ceil(dim, PARTITIONS), _ceil(value_dim, BANK)
    steps = _runs(spans, KEY_TILE)
    per_head = steps * (_scoring_size(call) + bool(banks))
    per_head += _runs(spans, PARTITIONS) * (banks + bool(banks))
    per_head += _runs(spans, section_length(dim, value_dim)) * (9 + banks)
    per_head -= 6 * sum(start < stop for start, stop, _, _ in spans)  # no rescaling
    per_head += len(spans) * (8 + 2 * strips)

    # Each block of resident queries loads the keys that any of them visits.
    caches = call.q.shape[0] * call.kv.kv_heads
    blocks = count_blocks(heads // caches * len(spans), caches)
    loads = min(heads * steps, caches * blocks * _ceil(call.kv.kv_len, KEY_TILE))
    per_load = 1 + 5 * strips + 4 * bool(banks)
    return int(heads * per_head + loads * per_load + 5 * caches * blocks)


def _scoring_size(call: KeyedCall) -> int:
    scoring = call.scoring
    options = scoring.softcap, scoring.mask, scoring.bias, scoring.alibi_slopes
    extras = sum(
        n for n, x in zip((22, 4, 6, 5), options, strict=True) if x is not None
    )
    return _ceil(call.q.shape[3], PARTITIONS) + 2 + extras


def _visibility_size(call: KeyedCall, rows: Rows, spans: Spans) -> int:
    shapes = [
        rows.folded_shape(x.shape) for x in (rows.mask, rows.bias) if x is not None
    ]
    if not shapes and is_fixed(call):
        return 0
    batch = max(x[0] for x in shapes) if is_fixed(call) else call.q.shape[0]
    heads = max((x[1] for x in shapes), default=1)
    plane = _runs(spans, KEY_TILE) * (6 + 2 * len(shapes)) + 4 * len(spans)
    return int(batch * heads * (plane + 3 * _ceil(call.kv.kv_len, KEY_TILE) + 4))


def _heads(call: KeyedCall, rows: Rows) -> int:
    return prod(rows.folded_shape(call.q.shape)[:2])


def _runs(spans: Spans, size: int) -> int:
    """Count the aligned runs of `size` keys that the spans touch."""
    starts, stops = np.array(spans).T[:2]
    return int((-(-stops // size) - starts // size).sum())


def _ceil(count: int, size: int) -> int:
    return int(-(-count // size))
