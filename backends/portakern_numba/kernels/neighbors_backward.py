"""The gradients of `kernels.neighbors`.

A patch sums ``dk`` and ``dv`` over its union in scratch. Others may list the same keys,
so it then waits for its *turn* to add them to a head's gradients. That fixes the order
of the additions. Tasks are claimed in the same order, so the one that it waits for is
already running.
"""

from portakern_numba.jobs import (
    SPECIAL_ROWS,
    Gradient,
    NeighborBackwardJob,
    NeighborBackwardScratch,
)
from portakern_numba.kernels.blocks import (
    Block,
    head_of,
    later_head,
    list_keys,
    list_rows,
    query_of,
    read_block,
)
from portakern_numba.kernels.gradients import (
    add_rows,
    key_sums,
    read_statistics,
    through_softmax,
)
from portakern_numba.kernels.listed_products import (
    RowLists,
    add_from_listed,
    add_to_listed,
    dot_listed,
)
from portakern_numba.kernels.pages import Keys, list_stored
from portakern_numba.kernels.patches import (
    Patch,
    first_block,
    list_patch,
    origins_of,
    score_patch,
    union_rows,
)
from portakern_numba.kernels.rows import locate, read_rows, write_rows
from portakern_numba.kernels.sharing import wait
from portakern_numba.kernels.tile import cut, fill, scale
from portakern_numba.simd import (
    Pointer,
    Tensor,
    cancelled,
    inline,
    lanes,
    rebase,
    routine,
    splat,
)
from portakern_numba.simd.atomics import read, write
from portakern_numba.simd.matrices import Matrix


def differentiate(
    job: NeighborBackwardJob, scratch: NeighborBackwardScratch, task: int
) -> None:
    patching, (batch, kv_heads, _, _) = job.patching, job.kv.k.shape
    stretch, chain = divmod(task, batch * kv_heads // patching.heads)
    for turn in range(stretch * job.stretch, (stretch + 1) * job.stretch):
        number, run = divmod(turn, patching.runs)
        first = first_block(job, chain, number)
        patch = list_patch(job, scratch, first, run * patching.slots)
        for head in range(patching.heads):
            block = later_head(first, head, 0)
            _differentiate_patch(job, scratch, block, patch)
            _add_to_dbias(job, scratch, block, patch, number)
            counter, waited = locate(job.turns, block.batch, block.kv_head, 0), 0
            while read(counter, 0) != turn and not cancelled(scratch):
                waited = wait(waited)
            if cancelled(scratch):
                return
            keys = Keys(block, 0, patch.keys, scratch.chosen)
            _add_to_keys(job.dk, job, scratch, keys, scratch.keys, turn)
            _add_to_keys(job.dv, job, scratch, keys, scratch.values, turn)
            _add_to_dq(job, scratch, block, run)
            write(counter, 0, turn + 1)


@routine
def _differentiate_patch(
    job: NeighborBackwardJob,
    scratch: NeighborBackwardScratch,
    block: Block,
    patch: Patch,
) -> None:
    pitch, slot_pitch = job.patching.pitch, job.patching.slot_pitch
    key_dim, value_dim = job.q.width, job.kv.v.width
    queries, douts = Matrix(scratch.queries, pitch), Matrix(scratch.douts, pitch)
    weights = Matrix(scratch.scores, slot_pitch)
    dscores = Matrix(scratch.dscores, slot_pitch)
    dqueries = Matrix(scratch.dqueries, pitch)
    read_block(queries, job.q, block, scratch.addresses, job.scoring.scale)
    read_block(douts, job.dout, block, scratch.addresses, 1.0)
    read_statistics(job, scratch, block, douts, dqueries)

    lists = score_patch(job, scratch, block, patch)
    dot_listed(douts, scratch.values, dscores, lists, value_dim)
    _through_softmax(weights, dscores, scratch, lists)
    fill(dqueries.data, block.rows * pitch, 0.0)
    add_from_listed(dqueries, scratch.keys, dscores, lists, key_dim)
    scale(dqueries.data, block.rows * pitch, job.scoring.scale)
    # The copies of k and v have served, and their sums take their place in the cache.
    fill(scratch.values, (patch.keys + SPECIAL_ROWS) * pitch, 0.0)
    add_to_listed(douts, scratch.values, weights, lists, value_dim)
    fill(scratch.keys, (patch.keys + SPECIAL_ROWS) * pitch, 0.0)
    add_to_listed(queries, scratch.keys, dscores, lists, key_dim)


@inline
def _through_softmax(
    logits: Matrix, dweights: Matrix, scratch: NeighborBackwardScratch, lists: RowLists
) -> None:
    for row in range(lists.rows):
        of_logits, of_dweights = cut(logits, row, 0).data, cut(dweights, row, 0).data
        lse = splat(of_logits, scratch.lse[row])
        delta = splat(of_logits, scratch.delta[row])
        for at in range(0, lists.counts[row], lanes(lse)):
            through_softmax(of_logits + at, of_dweights + at, lse, delta)


@routine
def _add_to_dbias(
    job: NeighborBackwardJob,
    scratch: NeighborBackwardScratch,
    block: Block,
    patch: Patch,
    number: int,
) -> None:
    dbias: Tensor = job.dbias
    for row in range(block.rows if dbias.address else 0):
        at = query_of(block, row) if dbias.shape[2] == job.q.shape[2] else number
        address = locate(dbias, block.batch, head_of(block, row), at)
        sums = rebase(scratch.dscores, address) + patch.first
        terms = scratch.dscores + row * job.patching.slot_pitch
        origins = origins_of(job, scratch, block, row)
        for slot in range(patch.lists.counts[row]):
            sums[origins[slot]] += terms[slot]


@routine
def _add_to_keys(
    gradient: Gradient,
    job: NeighborBackwardJob,
    scratch: NeighborBackwardScratch,
    keys: Keys,
    terms: Pointer,
    turn: int,
) -> None:
    """Add a union's terms to a head's sums. Clear them first, and round them last."""
    sums, patching = gradient.sums, job.patching
    if turn == 0:
        fill(scratch.douts, sums.width, 0.0)
        _write_head(sums, job, scratch, keys.block, Matrix(scratch.douts, 0))
    list_stored(scratch.addresses, sums, job.kv, keys)
    add_rows(scratch.addresses, union_rows(job, terms), keys.length, sums.width)
    rounded: Tensor = gradient.rounded
    if rounded.address and turn == patching.blocks * patching.runs - 1:
        whole = key_sums(gradient, scratch, keys.block, 0)
        _write_head(rounded, job, scratch, keys.block, whole)


@inline
def _write_head(
    target: Tensor,
    job: NeighborBackwardJob,
    scratch: NeighborBackwardScratch,
    head: Block,
    source: Matrix,
) -> None:
    kv_len, most = target.shape[2], job.patching.union
    for first in range(0, kv_len, most):
        count = min(most, kv_len - first)
        list_keys(scratch.addresses, target, head, first, count)
        write_rows(target, scratch.addresses, cut(source, first, 0), count)


@inline
def _add_to_dq(
    job: NeighborBackwardJob, scratch: NeighborBackwardScratch, block: Block, run: int
) -> None:
    addresses, terms = scratch.addresses, Matrix(scratch.dqueries, job.patching.pitch)
    rounded: Tensor = job.dq.rounded
    is_final = rounded.address != 0 and run == job.patching.runs - 1
    list_rows(addresses, job.dq.sums, block, 0)
    if run:
        add_rows(addresses, terms, block.rows, job.q.width)
        if is_final:
            read_rows(terms, job.dq.sums, addresses, block.rows, job.q.width)
    elif not is_final:
        write_rows(job.dq.sums, addresses, terms, block.rows)
    if is_final:
        list_rows(addresses, rounded, block, 0)
        write_rows(rounded, addresses, terms, block.rows)
