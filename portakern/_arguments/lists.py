"""Check the lists of keys that sparse attention takes, and what goes with them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from portakern._arguments.frame import Frame, broadcasts, one_of
from portakern._arguments.limits import ELEMENTS, SLOTS, check_size
from portakern._arguments.placement import greatest
from portakern._arguments.scalars import integer, pair
from portakern._contract.calls import AttentionCall, KeyValues, Scoring
from portakern._contract.dtypes import Array
from portakern._libraries import Library
from portakern._plans.tape import Operand, apply

BlockSize: TypeAlias = Sequence[int]


def lower_lists(
    frame: Frame,
    kv: KeyValues,
    scoring: Scoring,
    indices: Any,
    block_size: BlockSize,
    bias: Any,
) -> AttentionCall:
    q_block, k_block = _check_block_size(block_size)
    indices = _check_indices(frame, kv, indices, q_block, k_block)
    if bias is not None:
        if (q_block, k_block) != (1, 1):
            raise ValueError(
                "bias needs block_size=(1, 1), as it has one value for each slot, got "
                f"block_size={(q_block, k_block)}; list single keys, or give "
                "attention a mask and the bias"
            )
        scoring = scoring._replace(bias=_check_bias(frame, bias, indices.shape[-1]))
    return AttentionCall(
        frame.lead,
        kv,
        scoring,
        indices,
        q_block=None if q_block == 1 else q_block,
        k_block=None if k_block == 1 else k_block,
    )


def _check_block_size(value: Any) -> tuple[int, int]:
    sizes = pair("block_size", value, "(queries, keys)")
    queries, keys = (
        integer("block_size[0]", sizes[0]),
        integer("block_size[1]", sizes[1]),
    )
    if min(queries, keys) < 1:
        raise ValueError(f"block_size must be positive, got {(queries, keys)}")
    check_size("block_size", "tokens in a block", max(queries, keys), ELEMENTS)
    return queries, keys


def _check_indices(
    frame: Frame, kv: KeyValues, value: Any, q_block: int, k_block: int
) -> Operand:
    indices, q_len = frame.integers("indices", value), frame.lead.shape[-2]
    lists = q_len if q_block == 1 else (q_len + q_block - 1) // q_block
    shape = indices.shape
    is_full = indices.ndim == frame.rank and broadcasts(
        shape[:-2], (*frame.batch, kv.kv_heads)
    )
    if not ((is_full or indices.ndim == 2) and one_of(shape[-2], lists)):
        rows = "q_len" if q_block == 1 else f"ceil(q_len / {q_block})"
        raise ValueError(
            f"indices must have shape (*batch, kv_heads or 1, {rows}, n) in either "
            f"layout, so begin with {(*frame.batch, kv.kv_heads, lists)}, where batch "
            f"axes of size 1 broadcast, or else have shape ({lists}, n), got {shape}"
        )
    check_size("indices", "slots for a query", shape[-1], SLOTS)
    apply(_check_values, indices, indices.library, kv, k_block)
    return frame.place_indices(indices).expand(frame.lead.ndim - indices.ndim)


def _check_values(indices: Array, library: Library, kv: KeyValues, block: int) -> None:
    last = greatest(indices, library)
    if last is None or last * block < kv.kv_len:
        return
    limit = f"kv_len, {kv.kv_len}"
    if block > 1:
        limit = f"{-(-kv.kv_len // block)}, the number of blocks of {block} in {limit}"
    raise ValueError(
        f"indices must be below {limit}, or negative for an unused slot, got {last}"
    )


def _check_bias(frame: Frame, value: Any, slots: int) -> Operand:
    if frame.small("bias", value).dtype == "bool":
        raise TypeError(
            "bias must hold floats, which are added to the scores, got bool; "
            "to hide a slot, make its index -1"
        )
    bias, full = frame.floats("bias", value), (*frame.lead.shape[:-1], slots)
    fits = bias.ndim <= frame.rank
    if not (fits and broadcasts(bias.shape, full[len(full) - bias.ndim :])):
        raise ValueError(
            f"bias must broadcast to {full[-frame.rank :]}, which is (*batch, q_heads, "
            f"q_len, n) in either layout: it has a value for each slot of indices, "
            f"not for each key, got {bias.shape}"
        )
    return frame.place(bias, "bias").expand(len(full) - bias.ndim)
