"""RoPE, with an optional RMSNorm, in one pass over memory.

A task takes a few tokens. It widens their table rows once, for all of their heads.
"""

from math import nan
from typing import NamedTuple

from portakern_numba.jobs import CACHE_LINE, RopeJob, RopeScratch
from portakern_numba.kernels.rows import BLANK, locate, read_position, read_rows
from portakern_numba.kernels.tile import cut, fill, scale
from portakern_numba.simd import (
    Pointer,
    Tensor,
    Vector,
    address_of,
    doubled,
    fma,
    inline,
    itemsize,
    lane_sum,
    lanes,
    load,
    load_pairs,
    prefetch,
    rebase,
    routine,
    splat,
    sqrt,
    store,
    store_pairs,
    stored_pointer,
)
from portakern_numba.simd.matrices import Matrix


class Head(NamedTuple):
    """One token's channels in one head, and all that acts on them."""

    x: Pointer
    out: Pointer
    cos: Pointer
    sin: Pointer
    weight: Pointer
    factor: Pointer


class Steps(NamedTuple):
    """From one head of a run to the next: x and out in bytes, the rest in elements."""

    x: int
    out: int
    table: int
    weight: int
    factor: int


class Run(NamedTuple):
    """One token's heads, or one head's tokens."""

    first: Head
    steps: Steps
    heads: int
    following: Head  # the first of the next run
    ahead: int


def rotate(job: RopeJob, scratch: RopeScratch, task: int) -> None:
    _, heads, seq, dim = job.x.shape
    most = job.tiling.tokens
    batch, token_block = divmod(task, (seq + most - 1) // most)
    first = token_block * most
    tokens = min(most, seq - first)
    _read_tables(job, scratch, batch, first, tokens)

    weight: Tensor = job.weight
    if weight.address:
        scratch.addresses[0] = weight.address
        read_rows(Matrix(scratch.weight, 0), weight, scratch.addresses, 1, weight.width)
    across_heads = weight.width > dim
    if across_heads:
        _find_token_factors(job, scratch, batch, first, tokens)

    # Follow the order of memory.
    by_token = abs(job.x.strides[1]) < abs(job.x.strides[2])
    weight_step, axis = dim * across_heads, 1 if by_token else 2
    strides = job.x.strides[axis], job.out.strides[axis]
    if by_token:
        steps = Steps(strides[0], strides[1], 0, weight_step, 0 if across_heads else 1)
    else:
        steps = Steps(strides[0], strides[1], job.tiling.table_pitch, 0, 1)
    runs, length = (tokens, heads) if by_token else (heads, tokens)
    following = _head_at(job, scratch, batch, 0, first, 0)
    for index in range(runs):
        start = following
        head, token = (0, index + 1) if by_token else (index + 1, 0)
        following = _head_at(job, scratch, batch, head, first, token)
        run = Run(start, steps, length, following, min(length, job.tiling.ahead))
        if weight.address and not across_heads:
            _find_head_factors(run, job)
        _rotate_run(run, job)


@inline
def _head_at(
    job: RopeJob, scratch: RopeScratch, batch: int, head: int, first: int, token: int
) -> Head:
    weight: Tensor = job.weight
    across_heads = weight.width > job.x.width
    return Head(
        _row(job.x, scratch, batch, head, first + token),
        _row(job.out, scratch, batch, head, first + token),
        scratch.cos + token * job.tiling.table_pitch,
        scratch.sin + token * job.tiling.table_pitch,
        scratch.weight + head * job.x.width * across_heads,
        scratch.factors + token * across_heads,
    )


@inline
def _later(run: Run, n: int) -> Head:
    """The hardware's prefetcher is slow to start on each run, and on each page."""
    n += run.ahead
    if n < run.heads:
        return _step(run.first, run.steps, n)
    return _step(run.following, run.steps, n - run.heads)


@inline
def _head_of(run: Run, n: int) -> Head:
    return _step(run.first, run.steps, n)


@inline
def _step(head: Head, steps: Steps, n: int) -> Head:
    return Head(
        rebase(head.x, address_of(head.x) + n * steps.x),
        rebase(head.out, address_of(head.out) + n * steps.out),
        head.cos + n * steps.table,
        head.sin + n * steps.table,
        head.weight + n * steps.weight,
        head.factor + n * steps.factor,
    )


@inline
def _row(
    tensor: Tensor, scratch: RopeScratch, batch: int, head: int, token: int
) -> Pointer:
    return rebase(stored_pointer(scratch), locate(tensor, batch, head, token))


@routine
def _read_tables(
    job: RopeJob, scratch: RopeScratch, batch: int, first: int, tokens: int
) -> None:
    call, like = job.call, scratch.addresses
    half, first_row = call.cos.width, call.offset + first
    if call.offsets.address:
        first_row += read_position(call.offsets, batch, 0, like)
    for is_sin in range(2):
        table = call.sin if is_sin else call.cos
        rows = Matrix(scratch.sin if is_sin else scratch.cos, job.tiling.table_pitch)
        for token in range(tokens):
            row = first_row + token
            if call.positions.address:
                row = read_position(call.positions, batch, first + token, like)
            inside = 0 <= row < table.shape[1]
            scratch.addresses[token] = locate(table, batch, row, 0) if inside else BLANK
        read_rows(rows, table, scratch.addresses, tokens, half)
        for token in range(tokens):
            values = cut(rows, token, 0).data
            if scratch.addresses[token] == BLANK:
                fill(values, half, nan)
            if is_sin and call.inverse:
                scale(values, half, -1.0)


@inline
def _sum_of_squares(x: Pointer, dim: int) -> float:
    wide = doubled(x)
    totals, whole = splat(wide, 0.0), dim - dim % lanes(wide)
    for at in range(0, whole, lanes(wide)):
        totals = fma(load(wide + at), load(wide + at), totals)
    squares: float = lane_sum(totals)
    for at in range(whole, dim, lanes(x)):
        rest = load(x + at, dim - at)
        squares += lane_sum(rest * rest)
    return squares


@inline
def _find_token_factors(
    job: RopeJob, scratch: RopeScratch, batch: int, first: int, tokens: int
) -> None:
    _, heads, _, dim = job.x.shape
    for token in range(tokens):
        squares = 0.0
        for head in range(heads):
            row = _row(job.x, scratch, batch, head, first + token)
            squares += _sum_of_squares(row, dim)
        scratch.factors[token] = squares / heads
    _invert_root_means(scratch.factors, tokens, dim, job)


@routine
def _find_head_factors(run: Run, job: RopeJob) -> None:
    factors, dim = run.first.factor, job.x.width
    for n in range(run.heads):
        factors[n] = _sum_of_squares(_head_of(run, n).x, dim)
    _invert_root_means(factors, run.heads, dim, job)


@inline
def _invert_root_means(squares: Pointer, count: int, terms: int, job: RopeJob) -> None:
    eps = job.call.eps
    for at in range(0, count, lanes(squares)):
        store(squares + at, 1.0 / sqrt(load(squares + at) / terms + eps))


@routine
def _rotate_run(run: Run, job: RopeJob) -> None:
    weight: Tensor = job.weight
    half, dim, normalised = job.call.cos.width, job.x.width, bool(weight.address)
    step = lanes(run.first.x)
    whole = half - half % (2 * step)
    # With constant flags, each of these becomes a tight loop of its own.
    if job.call.interleaved and normalised:
        _rotate_whole_vectors(run, whole, half, True, True)
    elif job.call.interleaved:
        _rotate_whole_vectors(run, whole, half, True, False)
    elif normalised:
        _rotate_whole_vectors(run, whole, half, False, True)
    else:
        _rotate_whole_vectors(run, whole, half, False, False)

    for at in range(half if whole and _ends_at_once(run) else whole, half, step):
        for n in range(run.heads):
            _rotate_pairs(
                _head_of(run, n), at, half - at, half, job.call.interleaved, normalised
            )
    for n in range(run.heads if 2 * half < dim else 0):
        head = _head_of(run, n)
        for at in range(2 * half, dim, step):
            store(head.out + at, _channels(head, at, dim - at, normalised), dim - at)


@inline
def _rotate_whole_vectors(
    run: Run, stop: int, half: int, interleaved: bool, normalised: bool
) -> None:
    """Go two vectors at a time, which also packs halves faster."""
    for n in range(run.heads if stop else 0):
        x, out, cos, sin, weight, factor = _head_of(run, n)
        head = Head(
            doubled(x),
            doubled(out),
            doubled(cos),
            doubled(sin),
            doubled(weight),
            factor,
        )
        later = _later(run, n)
        for at in range(0, stop, lanes(head.x)):
            for line in range(0, 2 * lanes(head.x), CACHE_LINE // itemsize(x)):
                prefetch(later.x + (2 * at + line))
                prefetch(later.out + (2 * at + line))
            _rotate_pairs(head, at, lanes(head.x), half, interleaved, normalised)
        for at in range(stop, half if _ends_at_once(run) else stop, lanes(x)):
            for line in range(0, 2 * lanes(x), CACHE_LINE // itemsize(x)):
                prefetch(later.x + (2 * at + line))
                prefetch(later.out + (2 * at + line))
            _rotate_pairs(
                _head_of(run, n), at, half - at, half, interleaved, normalised
            )


@inline
def _ends_at_once(run: Run) -> bool:
    """Say whether a head's last pairs follow the others, or wait for a second pass.

    Halves are bound by arithmetic, not memory, and lose by the longer loop.
    """
    size: int = itemsize(run.first.x)
    return size > 2


@inline
def _channels(head: Head, at: int, count: int, normalised: bool) -> Vector:
    some = load(head.x + at, count)
    return some * head.factor[0] * load(head.weight + at) if normalised else some


@inline
def _rotate_pairs(
    head: Head, at: int, count: int, half: int, interleaved: bool, normalised: bool
) -> None:
    """Rotate up to a vector of pairs, from pair number `at` on."""
    if interleaved:
        a, b = load_pairs(head.x + 2 * at, 2 * count)
        if normalised:
            for_a, for_b = load_pairs(head.weight + 2 * at, 2 * lanes(a))
            a, b = a * head.factor[0] * for_a, b * head.factor[0] * for_b
    else:
        a = _channels(head, at, count, normalised)
        b = _channels(head, half + at, count, normalised)
    cos, sin = load(head.cos + at), load(head.sin + at)
    a, b = fma(a, cos, -(b * sin)), fma(a, sin, b * cos)
    if interleaved:
        store_pairs(head.out + 2 * at, a, b, 2 * count)
    else:
        store(head.out + at, a, count)
        store(head.out + (half + at), b, count)
