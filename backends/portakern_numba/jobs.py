"""The records that launch code hands to kernels.

A kernel is a function ``(job, scratch, task)``, run once for each task number.
It sees the fields of its job under the names given here: an array as a tensor
(address, dtype, shape, strides), a float in the accumulation dtype, and None as zero.

A kernel is built with or without *extras*: the fields in `EXTRAS`, and the functions
marked `simd.extra` that read them. So a plain call neither compiles nor tests for them.

A scratch record gives the *length* of each of a thread's work arrays, and the
kernel sees a pointer to that many `Floats` (accumulation dtype) or `Words` (int64).
"""

from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from portakern._contract.calls import KeyValues, RopeCall, Scoring
from portakern._contract.dtypes import Array
from portakern._contract.key_range import Band

Floats: TypeAlias = Annotated[Any, "acc_dtype"]
Words: TypeAlias = Annotated[Any, "int64"]

EXTRAS = (
    "softcap bias alibi_slopes dropout seed seeds batch_rows dropping dbias "
    "block_table k_scale v_scale k_factor v_factor lists"
)

# A launch's *block* holds these control words, then the job, then the offsets of the
# scratch arrays. Words that threads write often have a cache line to themselves.
NEXT_TASK, SEATS, CANCELLED, TASKS, RUN_TASK, SCRATCH_BYTES, LEADING = (
    0,
    8,
    *range(16, 21),
)
CONTROL_WORDS, BLOCK_WORDS = 24, 400
# The *board* of `kernels.sharing`: a count of idle helpers, then an entry per launch.
IDLE, ENTRY_WORDS, BOARD_WORDS = 0, 8, 72

# Byte offsets in PyArrayObject and PyArray_Descr, as NumPy 2's C ABI fixes them. An
# object's header is longer in free-threaded builds. `runtime.host` checks them all.
ARRAY_DATA, ARRAY_RANK, ARRAY_SHAPE, ARRAY_STRIDES, ARRAY_DTYPE = (
    object.__basicsize__ + offset for offset in (0, 8, 16, 24, 40)
)
DTYPE_CHAR, DTYPE_ITEMSIZE = (object.__basicsize__ + offset for offset in (9, 24))
TUPLE_ITEMS = tuple.__basicsize__

ITEMSIZE = {
    "bool": 1,
    "int8": 1,
    "float8_e4m3fn": 1,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "int32": 4,
    "float64": 8,
    "saturating float64": 8,
    "int64": 8,
}
CACHE_LINE = 64
# Rows farther apart than this compete for cache sets. It takes more if a product reads
# only along them, a few at a time.
CLOSE_STRIDE, CLOSE_FOR_ROWS = 256, 1024
SCRATCH_ALIGNMENT = 128  # Each array is padded to two of the widest vectors.
STEPS = 8  # addresses that are listed at once, even past the end of a list
RADIX_BITS = 8
LIST_STEP = 4  # slots whose products are taken at once
SPECIAL_ROWS = 2  # in a union: see `kernels.patches`
PROBE_CHAINS = 12


class RopeTiling(NamedTuple):
    tokens: int  # in a task
    table_pitch: int
    ahead: int  # heads, from the one in use to the one being prefetched


class RopeJob(NamedTuple):
    """Rotate `x`, which is the call's q or its k."""

    call: RopeCall
    x: Array
    out: Array
    weight: Array | None
    tiling: RopeTiling


class RopeScratch(NamedTuple):
    addresses: Words
    cos: Floats
    sin: Floats
    weight: Floats
    factors: Floats


class Tiling(NamedTuple):
    """How attention is cut up. A *row* is one query of one head."""

    heads: int  # key heads in a task
    rows: int  # in a block
    keys: int  # in a tile
    splits: int  # of the keys, among tasks
    key_pitch: int  # elements between rows of q or k in scratch
    value_pitch: int
    tile_pitch: int  # elements between rows of a tile's worth of keys
    mask_floor: float  # the mask value that hides a key


def count_blocks(rows: int, run: int, size: int) -> int:
    """Count the blocks of `size` rows, if none may reach across runs of `run`."""
    return rows // run * ((run + size - 1) // size) + (rows % run + size - 1) // size


class Dropping(NamedTuple):
    threshold: int  # the least draw that keeps a weight
    factor: float  # for those that are kept


class Listed(NamedTuple):
    """A block of rows, the same in every key head, and where its results go."""

    batch: int
    first: int
    rows: int
    out_batch: int
    out_first: int


class Lists(NamedTuple):
    """A sparse call's indices, and its `lists.Blocks`."""

    indices: Array
    queries: int
    keys: int
    limit: int


class AttentionJob(NamedTuple):
    q: Array
    kv: KeyValues
    scoring: Scoring
    lists: Lists | None
    band: Band
    tiling: Tiling
    in_place: bool  # k and v are read where they lie, not staged in scratch
    blocks: Array | None  # Each row is a `Listed`. None means a regular grid.
    sinks: Array | None
    out: Array  # with splits: (batch * splits, ...), for `MergeJob` to join
    lse: Array | None  # A fourth axis makes room for its rest.
    dropping: Dropping | None


class AttentionScratch(NamedTuple):
    addresses: Words
    starts: Words
    stops: Words
    rows: Words
    upcoming: Words
    query_rows: Words
    out_rows: Words
    queries: Floats
    keys: Floats
    values: Floats
    scores: Floats
    mask: Floats
    zeros: Floats
    staging: Floats
    result: Floats
    row_max: Floats
    row_sum: Floats
    bias: Floats = 0
    alibi: Floats = 0
    draws: Floats = 0
    counters: Words = 0
    pairs: Floats = 0
    pairs_of: Words = 0  # which list, and how many of its rows
    marks: Floats = 0
    scales: Floats = 0
    scale_rows: Words = 0
    chosen: Words = 0
    unsorted: Words = 0
    buckets: Words = 0


class MergeJob(NamedTuple):
    parts: Array
    part_lse: Array  # with its rest
    sinks: Array | None
    out: Array
    lse: Array | None
    splits: int


class MergeScratch(NamedTuple):
    values: Words
    weights: Floats
    rests: Floats
    result: Floats
    row_max: Floats
    row_sum: Floats


class PartsJob(NamedTuple):
    """A task is a block of `rows` rows of a `group` of heads."""

    arrays: int  # the address of a tuple: the outs, and then the lses
    parts: int
    batch_axes: int  # of those arrays; `out` and `lse` have one
    group: int
    rows: int
    blocks: int  # in a group
    sinks: Array | None
    out: Array
    lse: Array


class PartsScratch(NamedTuple):
    values: Words  # for each row and part
    weights: Floats
    rests: Floats  # for each part
    steps: Words
    staging: Floats
    addresses: Words  # for each row
    row_max: Floats
    row_sum: Floats
    out_place: Words = 4  # an address, and then strides
    lse_place: Words = 3


class Gradient(NamedTuple):
    sums: Array  # in the accumulation dtype, padded to whole vectors if it is rounded
    rounded: Array | None  # the result, unless `sums` is


class Chains(NamedTuple):
    """A task takes every `batch`-th row, and in each every `kv_heads`-th key head."""

    batch: int
    kv_heads: int


class PlainKeyValues(NamedTuple):
    """A kernel that sees only these compiles nothing for caches."""

    k: Array
    v: Array


class BackwardJob(NamedTuple):
    q: Array
    kv: PlainKeyValues
    scoring: Scoring
    lists: Lists | None
    band: Band
    tiling: Tiling
    result: Array
    dout: Array
    lse: Array
    dlse: Array | None
    dq: Gradient
    dk: Gradient
    dv: Gradient
    dbias: Array | None  # zeros at first; its batch axis counts copies
    dropping: Dropping | None
    chains: Chains
    block_pitch: int
    round: int  # from 0 to tiling.splits - 1


class BackwardScratch(NamedTuple):
    addresses: Words
    starts: Words
    stops: Words
    key_rows: Words
    value_rows: Words
    upcoming: Words
    dbias_rows: Words
    query_rows: Floats
    dout_rows: Floats
    queries: Floats
    douts: Floats
    dqueries: Floats
    keys: Floats
    values: Floats
    weights: Floats
    dscores: Floats
    cap_gradients: Floats
    mask: Floats
    zeros: Floats
    staging: Floats
    lse: Floats
    delta: Floats
    seeing: Floats
    bias: Floats
    alibi: Floats
    draws: Floats
    counters: Words
    pairs: Floats = 0
    pairs_of: Words = 0  # which list, and how many of its rows
    chosen: Words = 0
    unsorted: Words = 0
    buckets: Words = 0


class Patching(NamedTuple):
    """How lists are cut into patches: blocks of queries, against runs of slots."""

    queries: int  # in a block
    blocks: int
    slots: int  # in a run, counting each key of a block of keys as one
    runs: int
    heads: int  # key heads in a task, which have the same lists
    union: int  # the most keys in one
    span: int  # see `kernels.listed_products`
    pitch: int  # elements between rows of q, k or v in scratch
    slot_pitch: int
    table_bits: int


class NeighborJob(NamedTuple):
    q: Array
    kv: KeyValues
    scoring: Scoring
    lists: Lists
    band: Band
    patching: Patching
    sinks: Array | None
    out: Array
    lse: Array | None  # A fourth axis makes room for its rest.


class NeighborScratch(NamedTuple):
    addresses: Words
    table: Words
    chosen: Words
    starts: Words
    stops: Words
    counts: Words
    offsets: Words
    origins: Words
    shown: Words
    bias: Floats
    scores: Floats
    queries: Floats
    result: Floats
    row_max: Floats
    row_sum: Floats
    scales: Floats
    scale_rows: Words
    keys: Floats
    values: Floats


class NeighborBackwardJob(NamedTuple):
    q: Array
    kv: PlainKeyValues
    scoring: Scoring
    lists: Lists
    band: Band
    patching: Patching
    result: Array
    dout: Array
    lse: Array
    dlse: Array | None
    dq: Gradient
    dk: Gradient
    dv: Gradient
    dbias: Array | None  # zeros at first: (batch, q_heads, q_len or blocks, slots)
    turns: Array  # (batch, kv_heads): how many patches have added their share
    stretch: int  # the turns that a task takes


class NeighborBackwardScratch(NamedTuple):
    addresses: Words
    table: Words
    chosen: Words
    starts: Words
    stops: Words
    counts: Words
    offsets: Words
    origins: Words
    shown: Words
    bias: Floats
    scores: Floats
    dscores: Floats
    queries: Floats
    douts: Floats
    dqueries: Floats
    lse: Floats
    delta: Floats
    keys: Floats
    values: Floats


class IndexerJob(NamedTuple):
    """One batch of *units*, each a block of queries of one key head."""

    q: Array
    kv: KeyValues
    scoring: Scoring
    band: Band
    weights: Array
    workspace: Array  # (units, queries, a margin, the keys in range, and a margin)
    indices: Array
    scores: Array | None
    first_unit: int
    splits: int
    pitch: int
    queries_at_once: int
    margin: int  # for the scores of a panel that is only partly in range


class ScoreScratch(NamedTuple):
    addresses: Words
    starts: Words
    stops: Words
    queries: Floats
    weights: Floats
    staging: Floats
    keys: Floats
    products: Floats
    scales: Floats
    scale_rows: Words


class SelectScratch(NamedTuple):
    starts: Words
    stops: Words
    counts: Words
    ranks: Words
    winners: Words
    spare: Words
    marks: Floats


class ProbeJob(NamedTuple):
    data: Array
    work: int  # in a task: vector FMAs, or bytes to read


class ProbeScratch(NamedTuple):
    result: Floats


class ExchangeLinks(NamedTuple):
    """What `kernels.exchange` needs: addresses of C functions, then objects."""

    describe: int
    wrap: int
    new_array: int
    set_base: int
    release: int
    dtypes: dict[int, Any]  # by DLDataType
    codes: dict[Any, int]  # the reverse
    ndarray: type = np.ndarray
    none: None = None
