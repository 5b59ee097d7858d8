"""Drop weights by the contract's pattern, in a panel that has a row to each lane."""

from typing import Any

from portakern._contract.dropout import DRAWS
from portakern_numba.kernels.blocks import Region, next_row
from portakern_numba.kernels.rows import locate, read_index
from portakern_numba.kernels.tile import cut, panel_width
from portakern_numba.simd import Tensor, doubled, extra, lanes, load, select, store
from portakern_numba.simd.matrices import Matrix
from portakern_numba.simd.philox import store_draws


@extra
def draw(scores: Matrix, job: Any, scratch: Any, region: Region) -> Matrix:
    """Return the draws for a region's scores. Without dropout, `drop` reads none."""
    if not job.dropping.factor:
        return scores
    draws = Matrix(scratch.draws, panel_width(scratch.draws))
    scoring, panel, origin = job.scoring, region.block, job.scoring.origin
    queries, heads = scratch.counters, scratch.counters + draws.pitch
    query, member = divmod(panel.first, panel.group)
    for row in range(panel.rows):
        queries[row] = origin.first_query + query
        heads[row] = origin.first_head + panel.kv_head * panel.group + member
        query, member = next_row(panel, query, member)

    seed, seeds = scoring.seed, scoring.seeds
    if seeds.address:
        seed = read_index(seeds, locate(seeds, panel.batch, 0, 0), heads)
        if seeds.itemsize == 4:
            seed &= 2**32 - 1
    rows: Tensor = scoring.batch_rows
    batch = read_index(rows, locate(rows, panel.batch, 0, 0), heads)
    first, skipped = divmod(origin.first_key + region.first, DRAWS)
    for lane in range(0, panel.rows, lanes(draws.data)):
        for key in range(0, skipped + region.keys, DRAWS):
            counter = first + key // DRAWS, queries + lane, heads + lane, batch
            store_draws(cut(draws, key, lane), counter, seed)
    return cut(draws, skipped, 0)


@extra
def kept_factor(usual: float, job: Any) -> float:
    """Return what dropout multiplies the kept weights by, or else `usual`."""
    factor: float = job.dropping.factor
    return factor if factor else usual


@extra
def drop(terms: Matrix, job: Any, draws: Matrix, region: Region, factor: float) -> None:
    """Zero the dropped among a region's weights or gradients, and scale the rest."""
    threshold = job.dropping.threshold
    if not job.dropping.factor:
        return
    for lane in range(0, region.block.rows, lanes(doubled(terms.data))):
        for key in range(region.keys):
            at, drawn = doubled(cut(terms, key, lane).data), cut(draws, key, lane).data
            store(at, load(at) * select(load(doubled(drawn)) < threshold, 0.0, factor))
