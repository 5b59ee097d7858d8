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
from portakern_cupy.jobs import IndexerChunk, ScoreJob, TopKJob
from portakern_cupy.launch.operands import check_lengths, key_range_of, shape_of, tensor
from portakern_cupy.launch.tiling import (
    INDEXER_RUN_COLUMNS,
    choose_kernel,
    tile_element,
)
from portakern_cupy.runtime.gpu import Kernel
from portakern_cupy.runtime.queue import LaunchQueue, ceil_div

# Small enough for the selection's passes to find most scores in an H100's L2 cache.
# One query's scores are always kept whole.
WORKSPACE_BYTES = 32 * 2**20

_ROUND_KEYS = 2048  # kRoundKeys in top_k.cu
_HISTOGRAM_BYTES = 1040


def lightning_indexer(call: IndexerCall) -> Results:
    shape = shape_of(call.q, call.k, call.k)
    batch, acc_dtype = call.q.shape[0], sum_dtype(dtype_name(call.q))
    check_lengths(top_k=call.top_k, batch=batch)
    if shape.group > INDEXER_RUN_COLUMNS:
        raise DeclinedError(
            f"its indexer takes at most {INDEXER_RUN_COLUMNS} query heads for each "
            f"key head, got {shape.group}"
        )
    with LaunchQueue(call.q) as queue:
        result_shape = batch, shape.kv_heads, shape.q_len, call.top_k
        indices = queue.empty(result_shape, "int32")
        scores = queue.empty(result_shape, acc_dtype) if call.return_scores else None
        inputs = tensor(call.q), tensor(call.k), tensor(call.weights, "bhs")
        results = tensor(indices), tensor(scores)
        for chunk, pairs, key_stop in _chunks(queue, call, acc_dtype):
            if key_stop > chunk.first_key:
                scoring = ScoreJob(
                    chunk, *inputs, shape.group, shape.head_dim, key_stop
                )
                _score(queue, call, scoring, pairs)
            selection = TopKJob(chunk, *results, call.top_k)
            _select(queue, selection, pairs, key_stop - chunk.first_key, acc_dtype)
        return indices, scores


def _chunks(
    queue: LaunchQueue, call: IndexerCall, acc_dtype: str
) -> Iterator[tuple[IndexerChunk, int, int]]:
    """Yield chunks, each with its count of (batch, key head) pairs and its last key."""
    batch, kv_heads, _, _ = call.k.shape
    q_len, all_pairs = call.q.shape[2], batch * kv_heads
    start, stop = call.keys.span(0, q_len)
    columns = ceil_div(max(stop - start, 1), 4) * 4
    rows = max(WORKSPACE_BYTES // (columns * np.dtype(acc_dtype).itemsize), 1)
    queries = ceil_div(q_len, ceil_div(q_len, rows))
    pairs = min(rows // queries, all_pairs)
    workspace = queue.workspace((pairs, 1, queries, columns), acc_dtype)
    keys = key_range_of(call.keys)
    for pair in range(0, all_pairs, pairs):
        for query in range(0, q_len, queries):
            count = min(queries, q_len - query)
            start, stop = call.keys.span(query, query + count)
            chunk = IndexerChunk(workspace, keys, pair, kv_heads, query, count, start)
            yield chunk, min(pairs, all_pairs - pair), stop


def _score(queue: LaunchQueue, call: IndexerCall, job: ScoreJob, pairs: int) -> None:
    element = tile_element(queue.hardware, call.q, call.k)
    dims = job.head_dim, job.head_dim
    tiling, kernel, wave_blocks = choose_kernel(
        queue.hardware, "indexer_scores", element, dims, 128
    )
    queries = job.chunk.queries
    key_tiles = ceil_div(job.key_stop - job.chunk.first_key, tiling.rows)
    # Long runs make the most of a tile of keys, but there should be a few waves.
    longest = INDEXER_RUN_COLUMNS // (ceil_div(job.group, 8) * 8)
    wanted_runs = ceil_div(4 * wave_blocks, pairs * key_tiles)
    job.key_tiles = key_tiles
    job.run_length = min(longest, max(ceil_div(queries, wanted_runs), longest // 8))
    job.runs = ceil_div(queries, job.run_length)
    queue.launch(kernel, pairs * job.runs * key_tiles, tiling.threads, job)


def _select(
    queue: LaunchQueue, job: TopKJob, pairs: int, keys: int, acc_dtype: str
) -> None:
    shared_bytes = _ROUND_KEYS * 2 * np.dtype(acc_dtype).itemsize + _HISTOGRAM_BYTES
    kernel = Kernel(
        "top_k.cu", f"indexer_top_k<{acc_dtype}, {shared_bytes}>", shared_bytes
    )
    threads = 64 if keys <= 512 else 256 if keys <= 4096 else 1024
    queue.launch(kernel, pairs * job.chunk.queries, threads, job)
