"""Choose tile sizes from what fits a GPU's registers and shared memory.

Large tiles read shared memory least for each product, which is what bounds these
kernels. Two blocks on a multiprocessor let one compute while the other waits. So the
choice is the largest tiling that allows two blocks, and failing that, one.
"""

from collections.abc import Iterable, Iterator
from enum import Enum
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from portakern._contract.backend import DeclinedError
from portakern._contract.calls import KeyValues, Scoring
from portakern._contract.dtypes import EIGHT_BITS, acc_dtype
from portakern._contract.fields import Spec
from portakern_cupy.runtime.gpu import Hardware, Kernel
from portakern_cupy.runtime.queue import WARP, ceil_div

Pass: TypeAlias = Literal["forward", "dq", "dkdv", "dbias", "indexer"]
_Shapes: TypeAlias = tuple[tuple[int, int, int], ...]

_KERNELS: dict[str, tuple[str, Pass]] = {
    "attention": ("attention.cu", "forward"),
    "sparse_attention": ("sparse.cu", "forward"),
    "attention_dq": ("backward.cu", "dq"),
    "attention_dkdv": ("backward.cu", "dkdv"),
    "sparse_dq": ("sparse_backward.cu", "dq"),
    "sparse_dkdv": ("sparse_backward.cu", "dkdv"),
    "attention_dbias": ("bias_gradient.cu", "dbias"),
    "indexer_scores": ("indexer.cu", "indexer"),
}

INDEXER_RUN_COLUMNS = 2048  # kRunColumns in indexer.cu
BIAS_GRADIENT_WIDTH = 32  # Heads of any size pass through such tiles in pieces.

_ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_WIDTHS = (32, 64, 96, 128, 192, 256)
_WIDEST_FORWARD = 576  # latent attention's keys
_OVERFLOW_WIDTH = 32
_RESERVED_BYTES = 1024  # of shared memory, by the driver, for each block

# Of a thread's 255 registers, what is left after operands, addresses and counters, by
# the bytes in an element. These are the most at which ptxas does not spill.
_ACCUMULATOR_REGISTERS = {2: 200, 4: 176, 8: 176}
_GATHER_REGISTERS = 16  # for the addresses of listed keys
_LISTING_REGISTERS = 32  # for those of the queries that list a key
_PLACE_REGISTERS = 24  # for those of keys in a cache

# (warps, rows for each warp, streamed rows), best first.
_TILES = (
    *((4, 32, step) for step in (64, 32, 16)),
    *((4, 16, step) for step in (64, 48, 32, 16)),
)
_NARROW_TILES = ((2, 16, 16), (1, 16, 16))
# Decode has rows for one warp. A few such blocks together keep the memory busy.
_DECODE_TILES = ((1, 16, 64), (1, 16, 32), (1, 16, 16))
_DECODE_BLOCKS = 4
# A list may have rows for only one warp or two, in either pass, and so may a block.
_TWO_WARP_TILES = ((2, 16, 64), (2, 16, 32), (2, 16, 16))

_GOOD_ENOUGH = 1.25  # Waves are four fifths full.


class Variant(Enum):
    """The options that a kernel is compiled for: ``Variant`` in logits.cuh."""

    PLAIN = "kPlain"
    MODIFIED = "kModified"
    TRAINING = "kTraining"


class Access(Enum):
    """How a kernel comes by its queries and keys: ``Access`` in cache.cuh."""

    DIRECT = "kDirect"
    PACKED = "kPacked"
    PAGED = "kPaged"
    SCALED = "kScaled"


class Walk(Enum):
    """How a sparse kernel goes through a list: ``Walk`` in listed_keys.cuh."""

    GATHERED = "kGathered"
    BLOCKED = "kBlocked"


class Tiling(NamedTuple):
    """The arguments of ``Tiling`` in tile.cuh, but for the last."""

    element: str
    warps: int
    warp_rows: int
    step: int
    width: int
    value_width: int
    cuts: int = 1
    wide: bool = False
    hold: bool = False

    @property
    def rows(self) -> int:
        return self.warps * self.warp_rows

    @property
    def threads(self) -> int:
        return self.warps * WARP


class TiledKernel(NamedTuple):
    """A tiling, its kernel, and the size of a wave: the blocks that run at once."""

    tiling: Tiling
    kernel: Kernel
    wave_blocks: int


def tile_element(hardware: Hardware, lead: Spec, *others: Spec) -> str:
    """Name the dtype of tiles. Halves use tensor cores only if nothing is rounded."""
    exact = lead.dtype, *EIGHT_BITS
    if hardware.capability >= 80 and all(x.dtype in exact for x in others):
        return lead.dtype
    return acc_dtype(lead)


def variant_of(scoring: Scoring) -> Variant:
    """Choose the cheapest variant that knows all of a call's options."""
    if not (scoring.bias is scoring.alibi_slopes is scoring.dropout is None):
        return Variant.TRAINING
    plain_scale = 1e-20 < scoring.scale < 1e20
    if scoring.mask is None and scoring.softcap is None and plain_scale:
        return Variant.PLAIN
    return Variant.MODIFIED


def access_of(kv: KeyValues, packed: bool = False) -> Access:
    """Choose the cheapest access that serves a form's keys."""
    if kv.k.dtype in EIGHT_BITS:
        return Access.SCALED
    if kv.block_table is not None:
        return Access.PAGED
    return Access.PACKED if packed else Access.DIRECT


def row_limit(hardware: Hardware, problems: int, rows: int) -> int:
    """Bound a block's rows, so that tiles are full and blocks fill the GPU."""
    if rows <= 16:
        return 16
    few = problems * ceil_div(rows, 128) < hardware.processors
    return 64 if rows <= 64 or few else 128


@lru_cache(maxsize=1024)
def choose_kernel(
    hardware: Hardware,
    function: str,
    element: str,
    dims: tuple[int, int],
    most_rows: int,
    variant: Variant | None = None,
    access: Access = Access.DIRECT,
    walk: Walk | None = None,
    grain: int | None = None,
) -> TiledKernel:
    """Instantiate a tiled kernel for heads of ``(head_dim, value_dim)``.

    Its step divides `grain`, if there is one.
    """
    (file, kind), sparse = _KERNELS[function], function.startswith("sparse")
    if variant is Variant.TRAINING:  # Dropout deals its bits to 16 rows of a warp.
        most_rows = min(most_rows, 64)
    for tiling, blocks in _candidates(kind, element, dims, most_rows, sparse):
        if grain and grain % tiling.step:
            continue
        size = _shared_bytes(kind, tiling, access, sparse)
        resident = hardware.processor_shared_bytes // (size + _RESERVED_BYTES)
        spare = _spare_registers(kind, tiling, variant)
        if access in (Access.PAGED, Access.SCALED):
            spare -= _PLACE_REGISTERS
        if access is Access.SCALED:  # Each of a lane's columns has two scales.
            spare -= tiling.step // 2
        if sparse:
            spare -= _LISTING_REGISTERS if kind == "dkdv" else _GATHER_REGISTERS
        if spare < 0 or resident < blocks or size > hardware.block_shared_bytes:
            continue
        tiling = tiling._replace(hold=_can_hold(kind, tiling, spare))
        arguments = ", ".join(str(x).lower() for x in (*tiling, size))
        flag = "" if variant is None else f", {variant.value}"
        flag += "" if walk is None else f", {walk.value}"
        flag += "" if access is Access.DIRECT else f", {access.value}"
        kernel = Kernel(file, f"{function}<Tiling<{arguments}>{flag}>", size)
        # Even at 255 registers a thread, a multiprocessor holds eight warps.
        wave_blocks = hardware.processors * min(resident, 8 // tiling.warps)
        return TiledKernel(tiling, kernel, wave_blocks)
    raise DeclinedError(
        f"no tiles fit the GPU's {hardware.block_shared_bytes} bytes of shared memory"
    )


def count_splits(
    blocks: int, wave_blocks: int, choices: Iterable[int], merge_cost: float = 0
) -> int:
    """Choose how many ways to split each block, so that no wave runs half empty.

    Costs are relative to that of the blocks' work on a full GPU. `choices` ascend.
    """

    def cost(splits: int) -> float:
        return ceil_div(blocks * splits, wave_blocks) * wave_blocks / (blocks * splits)

    best, least = 1, cost(1)
    for splits in choices:
        if least <= _GOOD_ENOUGH:
            break
        if cost(splits) < least:
            best, least = splits, cost(splits)
    return best if least + merge_cost < cost(1) else 1


def _candidates(
    kind: Pass, element: str, dims: tuple[int, int], most_rows: int, sparse: bool
) -> Iterator[tuple[Tiling, int]]:
    """Yield tilings, best first, with the blocks a multiprocessor should hold."""
    tiles: _Shapes
    rounds: list[tuple[_Shapes, int]]
    if (kind == "forward" or sparse) and most_rows == 16:
        # In the dk kernel, each streamed row needs a thread.
        tiles = _DECODE_TILES[1:] if kind == "dkdv" else _DECODE_TILES
        rounds = [(tiles, _DECODE_BLOCKS), (_DECODE_TILES[-1:], 1)]
    elif most_rows == 32:
        rounds = [(_TWO_WARP_TILES, _DECODE_BLOCKS), (_NARROW_TILES, 1)]
    else:
        tiles = tuple(x for x in _TILES if x[0] * x[1] <= max(most_rows, 64))
        if _ITEM_BYTES[element] == 2:  # These do too little between two barriers.
            tiles = tuple(x for x in tiles if x[1:] != (32, 16))
        if kind == "indexer":
            tiles = tuple(x for x in tiles if INDEXER_RUN_COLUMNS % x[2] == 0)
        rounds = [(tiles, 2), (tiles, 1), (_NARROW_TILES, 1)]
    for width, value_width, wide in _widths(kind, element, *dims):
        for shapes, blocks in rounds:
            for cuts in (1, 2, 4) if kind in ("dq", "dkdv") else (1,):
                if width % (16 * cuts) == value_width % (16 * cuts) == 0:
                    for shape in shapes:
                        yield (
                            Tiling(element, *shape, width, value_width, cuts, wide),
                            blocks,
                        )


def _widths(
    kind: Pass, element: str, head_dim: int, value_dim: int
) -> Iterator[tuple[int, int, bool]]:
    """Yield tile widths for q and v, and whether heads overflow them."""
    width, value_width = _round_up(head_dim), _round_up(value_dim)
    if max(width, value_width) <= 128:  # One kernel for all the small pairs.
        width = value_width = max(width, value_width)
    if kind == "forward":  # Blocks may share out v's columns freely.
        value_width = min(value_width, 128 if element == "float64" else 256)
    if max(width, value_width) <= (_WIDEST_FORWARD if kind == "forward" else 256):
        yield width, value_width, False
    for narrow in (128, 64, 32):
        yield narrow, narrow, True


def _round_up(dim: int) -> int:
    return next((width for width in _WIDTHS if width >= dim), ceil_div(dim, 64) * 64)


def _shared_bytes(kind: Pass, tiling: Tiling, access: Access, sparse: bool) -> int:
    """Bound a kernel's shared memory. The kernel fails to compile if it is more."""
    item = _ITEM_BYTES[tiling.element]
    acc_item = max(item, 4)
    rows, step = tiling.rows, tiling.step
    q_row, v_row = tiling.width * item + 16, tiling.value_width * item + 16
    row_stats = 4 * acc_item
    size = {
        "forward": rows * (q_row + 8) + 2 * step * (q_row + v_row),
        "dq": (rows + 2 * step) * (q_row + v_row) + rows * (8 + row_stats),
        "dkdv": (rows + 2 * step) * (q_row + v_row) + 2 * step * (row_stats + acc_item),
        "dbias": 2 * ((rows + step) * (q_row + v_row) + rows * row_stats),
        "indexer": (rows + 2 * step) * q_row + INDEXER_RUN_COLUMNS * acc_item,
    }[kind]
    if access in (Access.PAGED, Access.SCALED):  # the keys' places
        size += 4 * (step * 8 + 16) if kind == "forward" else rows * (8 + acc_item)
    if access is Access.SCALED:
        widths = tiling.width, tiling.value_width
        k_bytes, v_bytes = (ceil_div(x, 64) * 64 + 16 for x in widths)
        if kind == "forward":  # Bytes and scales take the second buffers' room.
            size += step * (k_bytes + v_bytes + 2 * acc_item - q_row - v_row)
        else:
            size += rows * k_bytes
    if sparse and kind == "dkdv":  # three tiles of located queries
        size += 3 * step * (8 + acc_item)
    if tiling.wide:
        size += (rows + step) * (_OVERFLOW_WIDTH * item + 16)
    staging = 8 * tiling.warps * (max(tiling.width, tiling.value_width) + 8) * acc_item
    return max(size + 64, staging)


def _spare_registers(kind: Pass, tiling: Tiling, variant: Variant | None) -> int:
    columns = {
        "forward": tiling.value_width + tiling.step,
        "dq": tiling.width // tiling.cuts + 2 * tiling.step,
        "dkdv": (tiling.width + tiling.value_width) // tiling.cuts + 2 * tiling.step,
        "dbias": 3 * tiling.step,
        "indexer": tiling.step,
    }[kind]
    if variant in (Variant.MODIFIED, Variant.TRAINING):
        columns += 2 * tiling.step  # A tile of the mask is in flight, with addresses.
    item = _ITEM_BYTES[tiling.element]
    numbers = tiling.warp_rows * columns // WARP
    if kind == "dkdv":  # Each of a lane's columns has its own lse.
        numbers += tiling.step // 4
        if item == 2 and tiling.step == 64 and tiling.width > 64:
            numbers += 32  # ptxas reads the rest of their RowStats along with it.
    if kind == "forward" and item == 4:  # Each of a lane's rows keeps a long sum.
        numbers += tiling.warp_rows // 4
    if kind == "forward" and item == 8:  # exp2 is a long polynomial.
        numbers += 16
    return _ACCUMULATOR_REGISTERS[item] - numbers * (2 if item == 8 else 1)


def _can_hold(kind: Pass, tiling: Tiling, spare_registers: int) -> bool:
    """Say whether the resident rows fit in registers as well."""
    columns = tiling.width + (tiling.value_width if kind in ("dq", "dkdv") else 0)
    needed = tiling.warp_rows * columns // (2 * WARP)
    halves = _ITEM_BYTES[tiling.element] == 2
    return halves and kind != "dbias" and needed <= spare_registers
