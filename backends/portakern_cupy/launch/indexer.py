"""Launch the lightning indexer: scores and selection, a workspace at a time."""

from collections.abc import Iterator

import numpy as np

from portakern._contract import (
    DeclinedError,
    IndexerCall,
    Results,
    dtype_name,
    sum_dtype,
)
from portakern_cupy.jobs import IndexerChunk, ScoreArguments, TopKArguments
from portakern_cupy.launch.operands import check_lengths, key_range_of, shape_of, tensor
from portakern_cupy.launch.tiling import INDEXER_RUN_COLUMNS, plan, tile_element
from portakern_cupy.runtime.gpu import Kernel
from portakern_cupy.runtime.job import Job, ceil_div

# Small enough for the selection's passes to find most scores in an H100's L2 cache.
# One query's scores are always kept whole.
WORKSPACE_BYTES = 32 * 2**20

_ROUND_KEYS = 2048  # kRoundKeys in top_k.cu
_HISTOGRAM_BYTES = 1040


def lightning_indexer(call: IndexerCall) -> Results:
    shape = shape_of(call.q, call.k, call.k)
    batch, sums = call.q.shape[0], sum_dtype(dtype_name(call.q))
    check_lengths(top_k=call.top_k, batch=batch)
    if shape.group > INDEXER_RUN_COLUMNS:
        raise DeclinedError(
            f"its indexer takes at most {INDEXER_RUN_COLUMNS} query heads for each "
            f"key head, got {shape.group}"
        )
    with Job(call.q) as job:
        result_shape = batch, shape.kv_heads, shape.q_len, call.top_k
        indices = job.empty(result_shape, "int32")
        scores = job.empty(result_shape, sums) if call.return_scores else None
        inputs = tensor(call.q), tensor(call.k), tensor(call.weights, "bhs")
        results = tensor(indices), tensor(scores)
        for chunk, pairs, key_stop in _chunks(job, call, sums):
            if key_stop > chunk.first_key:
                scoring = ScoreArguments(
                    chunk, *inputs, shape.group, shape.head_dim, key_stop
                )
                _score(job, call, scoring, pairs)
            selection = TopKArguments(chunk, *results, call.top_k)
            _select(job, selection, pairs, key_stop - chunk.first_key, sums)
        return indices, scores


def _chunks(
    job: Job, call: IndexerCall, sums: str
) -> Iterator[tuple[IndexerChunk, int, int]]:
    """Yield chunks, each with its count of (batch, key head) pairs and its last key."""
    batch, kv_heads, _, _ = call.k.shape
    q_len, all_pairs = call.q.shape[2], batch * kv_heads
    start, stop = call.keys.span(0, q_len)
    columns = ceil_div(max(stop - start, 1), 4) * 4
    rows = max(WORKSPACE_BYTES // (columns * np.dtype(sums).itemsize), 1)
    queries = ceil_div(q_len, ceil_div(q_len, rows))
    pairs = min(rows // queries, all_pairs)
    workspace = job.workspace((pairs, 1, queries, columns), sums)
    keys = key_range_of(call.keys)
    for pair in range(0, all_pairs, pairs):
        for query in range(0, q_len, queries):
            count = min(queries, q_len - query)
            start, stop = call.keys.span(query, query + count)
            chunk = IndexerChunk(workspace, keys, pair, kv_heads, query, count, start)
            yield chunk, min(pairs, all_pairs - pair), stop


def _score(job: Job, call: IndexerCall, arguments: ScoreArguments, pairs: int) -> None:
    element = tile_element(job.hardware, call.q, call.k)
    dims = arguments.head_dim, arguments.head_dim
    tiling, kernel, slots = plan(job.hardware, "indexer_scores", element, dims, 128)
    queries = arguments.chunk.queries
    key_tiles = ceil_div(arguments.key_stop - arguments.chunk.first_key, tiling.rows)
    # Long runs make the most of a tile of keys, but there should be a few waves.
    longest = INDEXER_RUN_COLUMNS // (ceil_div(arguments.group, 8) * 8)
    wanted_runs = ceil_div(4 * slots, pairs * key_tiles)
    arguments.key_tiles = key_tiles
    arguments.run_length = min(
        longest, max(ceil_div(queries, wanted_runs), longest // 8)
    )
    arguments.runs = ceil_div(queries, arguments.run_length)
    job.launch(kernel, pairs * arguments.runs * key_tiles, tiling.threads, arguments)


def _select(
    job: Job, arguments: TopKArguments, pairs: int, keys: int, sums: str
) -> None:
    shared_bytes = _ROUND_KEYS * 2 * np.dtype(sums).itemsize + _HISTOGRAM_BYTES
    kernel = Kernel("top_k.cu", f"indexer_top_k<{sums}, {shared_bytes}>", shared_bytes)
    threads = 64 if keys <= 512 else 256 if keys <= 4096 else 1024
    job.launch(kernel, pairs * arguments.chunk.queries, threads, arguments)
