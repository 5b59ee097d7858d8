"""Choose attention's kernels, once the key range and the strides are known."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from portakern._contract.calls import AttentionCall
from portakern._contract.key_range import Band
from portakern_numba.jobs import CLOSE_STRIDE, ITEMSIZE, AttentionScratch, Tiling
from portakern_numba.launch.attention_plan import (
    FEW_ROWS,
    KEYS_PER_ROW,
    MOST_DECODE_ROWS,
    plan_attention,
    rough_count,
)
from portakern_numba.launch.memo import memoise
from portakern_numba.launch.packing import (
    Packing,
    Sequences,
    find_sequences,
    may_be_packed,
    pack,
)
from portakern_numba.launch.planning import (
    BLOCK_SIZES,
    Listing,
    ceil_div,
    has_extras,
    listing_of,
    mask_floor,
    pair_dtype,
    precision_of,
)
from portakern_numba.runtime.loading import Kernel, load_kernel

_WORK_TO_PACK = 4e6  # Less is over before its sequences could be found.

# A named tuple would add 0.4 µs to each new kv_len.
Launch = tuple[Kernel, Band, Tiling, bool, Packing | None, AttentionScratch, int, int]
_Strides = tuple[int, ...]

# A model's layers repeat their ranges. These grow with the queries, so few are kept.
_MOST_PACKED = 8
_packed: dict[tuple[object, ...], list[Launch]] = {}


def _load_decoders(acc_dtype: str, stored: str, extras: bool) -> list[Kernel]:
    """Load the staged one and the one that reads in place, since strides choose."""
    return [load_kernel("decode.attend", acc_dtype, x, extras) for x in (None, stored)]


class Planner:
    def __init__(self, form: AttentionCall, may_decode: bool) -> None:
        precision, kv = precision_of(form.q), form.kv
        acc_dtype, stored = precision.acc_dtype, kv.k.dtype
        is_sparse = form.indices is not None
        self.extras = extras = has_extras(form.scoring) or kv.is_cache or is_sparse
        self.may_decode, self.paired = may_decode, pair_dtype(form) is not None
        tiled = "attention.attend", acc_dtype, pair_dtype(form), extras
        self.load_tiled = cache(partial(load_kernel, *tiled))
        self.load_decoders = cache(partial(_load_decoders, acc_dtype, stored, extras))

        self.precision, self.floor = precision, mask_floor(form.scoring)
        self.q_shape, self.kv_heads, self.value_dim = (
            form.q.shape,
            kv.kv_heads,
            kv.value_dim,
        )
        self.itemsize, self.is_paged = ITEMSIZE[stored], kv.block_table is not None
        is_even = form.q.shape[3] % 2 == 0  # Else a key's last pair reaches past it.
        self.is_operand = is_even if self.paired else stored == acc_dtype
        self.fills_a_vector = min(form.q.shape[3], kv.value_dim) >= precision.lanes

        strides = "kv.k.strides", "kv.v.strides"
        self._regular = memoise(form, self._plan_grid, *strides)
        self.find_launches: Callable[[AttentionCall], list[Launch]] = self._regular
        if is_sparse:
            plan = partial(self._plan_lists, form)
            self.find_launches = memoise(form, plan, *strides, *BLOCK_SIZES)
            return  # The sizes of its blocks choose the kernel, and are in no form.
        _, q_heads, q_len, _ = form.q.shape
        is_packed = q_len > 1 and may_be_packed(form.scoring.keys)
        if is_packed:
            self.find_launches = self._find_packed
        # All that this form can need, so that no later call of it stalls to compile.
        is_step = may_decode and q_heads // kv.kv_heads * q_len <= MOST_DECODE_ROWS
        if is_step or (is_packed and may_decode):
            self.load_decoders()
        if not is_step or is_packed or form.return_rest:
            self.load_tiled()

    def _plan_grid(self, band: Band, *strides: _Strides) -> list[Launch]:
        return [self._plan(band, self.q_shape, band.width, self.may_decode, strides)]

    def _plan_lists(self, form: AttentionCall, band: Band, *given: Any) -> list[Launch]:
        strides, listing = given[:2], listing_of(form, *given[2:])
        shape, keys = self.q_shape, listing.slots * listing.keys
        return [self._plan(band, shape, keys, self.may_decode, strides, listing)]

    def _find_packed(self, call: AttentionCall) -> list[Launch]:
        regular, keys = self._regular(call), call.scoring.keys
        ((_, band, *_, work),) = regular
        if work < _WORK_TO_PACK or not may_be_packed(keys):
            return regular
        strides = call.kv.k.strides, call.kv.v.strides
        arrays = [x for x in (keys.q_offsets, keys.starts, keys.stops) if x is not None]
        key = (
            self,
            band,
            call.kv.kv_len,
            strides,
            *[(x.shape, x.tobytes()) for x in arrays],
        )
        if (launches := _packed.get(key)) is None:
            step_rows = MOST_DECODE_ROWS if self.may_decode else 0
            sequences = find_sequences(call, step_rows, self.precision.panel)
            launches = regular
            if sequences is not None:
                kinds = sequences.by_kind()
                launches = [self._plan_sequences(band, x, *strides) for x in kinds]
            if len(_packed) >= _MOST_PACKED:
                _packed.clear()
            _packed[key] = launches
        return launches

    def _plan_sequences(
        self, band: Band, sequences: Sequences, *strides: _Strides
    ) -> Launch:
        """Plan sequences of one kind as a batch of them would be planned."""
        (_, q_heads, _, head_dim), queries = self.q_shape, sequences.queries
        decodes, total = bool(sequences.is_step[0]), int(queries.sum())
        # Tiles suit the prompts that hold most of the queries.
        typical = int(queries.max() if decodes else queries @ queries // total)
        count = len(queries) if decodes else ceil_div(total, typical)
        shape, keys = (count, q_heads, typical, head_dim), int(sequences.keys.max())
        kernel, _, tiling, in_place, _, scratch, _, work = self._plan(
            band, shape, keys, decodes, strides
        )
        packing = pack(sequences, q_heads // self.kv_heads, tiling)
        tasks = len(packing.blocks) * self.kv_heads // tiling.heads * tiling.splits
        return kernel, band, tiling, in_place, packing, scratch, tasks, work

    def _plan(
        self,
        band: Band,
        q_shape: tuple[int, ...],
        keys: int,
        may_decode: bool,
        strides: tuple[_Strides, ...],
        listing: Listing | None = None,
    ) -> Launch:
        (_, head_stride, key_stride, step), v_strides = strides
        heads_adjoin = not listing and 0 < head_stride < abs(key_stride)
        decodes, tiling, scratch, tasks, work_per_key = plan_attention(
            self.precision,
            q_shape,
            self.kv_heads,
            self.value_dim,
            rough_count(keys),
            head_stride if heads_adjoin else 0,
            max(head_stride, 0) if self.is_paged and not listing else 0,
            listing,
            self.floor,
            self.extras,
            may_decode,
            self.paired,
        )
        contiguous = step == v_strides[3] == self.itemsize
        if decodes:
            in_place = contiguous and self.fills_a_vector
            kernel = self.load_decoders()[in_place]
        else:
            close = max(abs(key_stride), abs(v_strides[2])) <= CLOSE_STRIDE
            pays = close or tiling.rows <= FEW_ROWS
            kernel = self.load_tiled()
            in_place = contiguous and pays and self.is_operand
        work = work_per_key * (keys + KEYS_PER_ROW)
        return kernel, band, tiling, in_place, None, scratch, tasks, work
