"""Launch the lightning indexer: scores and selection, a workspace at a time."""

from collections.abc import Iterator

import numpy as np

from portakern._contract.backend import DeclinedError
from portakern._contract.calls import IndexerCall, Results
from portakern._contract.dtypes import acc_dtype
from portakern._contract.key_range import Band, band_of
from portakern_cupy.jobs import IndexerChunk, KeyRange, ScoreJob, TopKJob
from portakern_cupy.launch.operands import (
    Sizes,
    check_length,
    prepare_cache,
    prepare_key_range,
    prepare_tensor,
    sizes_of,
)
from portakern_cupy.launch.tiling import (
    INDEXER_RUN_COLUMNS,
    TiledKernel,
    access_of,
    choose_kernel,
    tile_element,
)
from portakern_cupy.runtime.gpu import Hardware, Kernel
from portakern_cupy.runtime.queue import Enqueue, LaunchQueue, ceil_div

# Small enough for the selection's passes to find most scores in an H100's L2 cache.
# One query's scores are always kept whole.
WORKSPACE_BYTES = 32 * 2**20

_ROUND_KEYS = 2048  # kRoundKeys in top_k.cu
_HISTOGRAM_BYTES = 1040


def prepare_indexer(hardware: Hardware, form: IndexerCall) -> Enqueue:
    sizes, dtype = sizes_of(form), acc_dtype(form.q)
    check_length("batch", sizes.batch)
    if sizes.group > INDEXER_RUN_COLUMNS:
        raise DeclinedError(
            f"its indexer takes at most {INDEXER_RUN_COLUMNS} query heads for each "
            f"key head, got {sizes.group}"
        )
    q, k = prepare_tensor(form.q), prepare_tensor(form.kv.k)
    weights = prepare_tensor(form.weights, "bhs")
    key_range, cache = prepare_key_range(form.scoring.keys), prepare_cache(form.kv)
    describe_indices = prepare_tensor(form.results[0])
    describe_scores = prepare_tensor(form.results[1] if form.return_scores else None)
    element = tile_element(hardware, form.q, form.kv.k)
    dims = sizes.head_dim, sizes.head_dim
    access = access_of(form.kv)
    scorer = choose_kernel(hardware, "indexer_scores", element, dims, 128, None, access)
    size = _ROUND_KEYS * 2 * np.dtype(dtype).itemsize + _HISTOGRAM_BYTES
    selector = Kernel("top_k.cu", f"indexer_top_k<{dtype}, {size}>", size)

    def enqueue(queue: LaunchQueue, call: IndexerCall) -> Results:
        check_length("kv_len", call.kv.kv_len)
        check_length("top_k", call.top_k)
        band, results = band_of(call), call.results
        indices = queue.allocate(results[0], call.indices_out)
        scores = (
            queue.allocate(results[1], call.scores_out) if call.return_scores else None
        )
        inputs = q(call.q), k(call.kv.k), weights(call.weights), cache(call.kv)
        outputs = describe_indices(indices), describe_scores(scores)
        keys = key_range(call.scoring.keys, band)
        for chunk, pairs, key_stop in _chunks(queue, sizes, band, keys, dtype):
            columns = key_stop - chunk.first_key
            if columns > 0:
                job = ScoreJob(chunk, *inputs, sizes.group, sizes.head_dim, key_stop)
                _score(queue, scorer, job, pairs)
            threads = 64 if columns <= 512 else 256 if columns <= 4096 else 1024
            selection = TopKJob(chunk, *outputs, call.top_k)
            queue.launch(selector, pairs * chunk.queries, threads, selection)
        return indices, scores

    return enqueue


def _chunks(
    queue: LaunchQueue, sizes: Sizes, band: Band, keys: KeyRange, dtype: str
) -> Iterator[tuple[IndexerChunk, int, int]]:
    """Yield chunks, each with its count of (batch, key head) pairs and its key stop."""
    batch, kv_heads, _, q_len, _, _ = sizes
    all_pairs = batch * kv_heads
    start, stop = band.span(0, q_len)
    columns = ceil_div(max(stop - start, 1), 4) * 4
    rows = max(WORKSPACE_BYTES // (columns * np.dtype(dtype).itemsize), 1)
    queries = ceil_div(q_len, ceil_div(q_len, rows))
    pairs = min(rows // queries, all_pairs)
    workspace = queue.workspace((pairs, 1, queries), columns, dtype)
    for pair in range(0, all_pairs, pairs):
        for query in range(0, q_len, queries):
            count = min(queries, q_len - query)
            start, stop = band.span(query, query + count)
            chunk = IndexerChunk(workspace, keys, pair, kv_heads, query, count, start)
            yield chunk, min(pairs, all_pairs - pair), stop


def _score(queue: LaunchQueue, scorer: TiledKernel, job: ScoreJob, pairs: int) -> None:
    tiling, kernel, wave_blocks = scorer
    queries = job.chunk.queries
    job.key_tiles = tiles = ceil_div(job.key_stop - job.chunk.first_key, tiling.rows)
    # Long runs make the most of a tile of keys, but there should be a few waves.
    longest = INDEXER_RUN_COLUMNS // (ceil_div(job.group, 8) * 8)
    wanted_runs = ceil_div(4 * wave_blocks, pairs * tiles)
    job.run_length = min(longest, max(ceil_div(queries, wanted_runs), longest // 8))
    job.runs = ceil_div(queries, job.run_length)
    queue.launch(kernel, pairs * job.runs * tiles, tiling.threads, job)
