"""Check k and v, which may be pools of pages, and may have 8 bits."""

from typing import Any

from portakern._arguments.casts import unmixed
from portakern._arguments.frame import Frame, broadcasts
from portakern._arguments.limits import check_axes, check_product
from portakern._arguments.placement import greatest
from portakern._arguments.scalars import number
from portakern._contract.calls import KeyValues
from portakern._contract.dtypes import EIGHT_BITS, FLOATS, Array
from portakern._libraries import Library
from portakern._plans.tape import Operand, apply

_POOL_SHAPES = {
    "bhsd": "(pages, kv_heads, page_size, dim)",
    "bshd": "(pages, page_size, kv_heads, dim)",
}


def check_keys(frame: Frame, k: Any, table: Any = None, scale: Any = None) -> KeyValues:
    given, k = k, _stored(frame, "k", k, table)
    q_heads, q_len, q_dim = frame.lead.shape[-3:]
    kv_heads, length, k_dim = k.shape[-3:]
    if k_dim != q_dim:
        raise ValueError(f"k must have q's head size, {q_dim}, got {k_dim}")
    if not divides(kv_heads, q_heads):
        hint = frame.layout_hint(divides(length, q_len))
        if table is not None:
            hint = f"; in this layout, a pool has shape {_POOL_SHAPES[frame.layout]}"
        raise ValueError(
            f"k's head count must divide q's, {q_heads}, got {kv_heads}{hint}"
        )
    k_scale, k_factor = _check_scale(frame, "k", given, table, scale)
    table = None if table is None else _check_table(frame, k, table)
    return KeyValues(k, None, table, k_scale, None, k_factor)


def check_key_values(
    frame: Frame, k: Any, v: Any, table: Any = None, scales: Any = (None, None)
) -> KeyValues:
    kv = check_keys(frame, k, table, scales[0])
    keys, values = unmixed(kv.k, _stored(frame, "v", v, table))
    if values.shape[:-1] != keys.shape[:-1]:
        raise ValueError(
            f"v must match the shape of k, {k.shape}, in all but the last axis, "
            f"got {v.shape}"
        )
    if values.dtype != keys.dtype:
        raise TypeError(
            f"v must have k's dtype, {keys.dtype}, got {values.dtype}; cast one of them"
        )
    v_scale, v_factor = _check_scale(frame, "v", v, table, scales[1])
    return kv._replace(k=keys, v=values, v_scale=v_scale, v_factor=v_factor)


def refuse_eight_bits(operation: str, **arrays: Any) -> None:
    """Only the forward calls take scales."""
    for name, array in arrays.items():
        if isinstance(array, Operand) and array.dtype in EIGHT_BITS:
            raise TypeError(
                f"{name} must be float16, bfloat16, float32 or float64, got "
                f"{array.dtype}: {operation} takes no 8-bit cache; cast it to float32, "
                f"and multiply by {name}_scale[..., None]"
            )


def divides(kv_heads: int, q_heads: int) -> bool:
    return (q_heads % kv_heads if kv_heads else q_heads) == 0


def _stored(frame: Frame, name: str, value: Any, table: Any) -> Operand:
    array = frame.sibling(name, value)
    if array.dtype not in FLOATS and array.dtype not in EIGHT_BITS:
        view = ", or view it as what its bytes hold" if array.dtype == "uint8" else ""
        raise TypeError(
            f"{name} must be float16, bfloat16, float32 or float64, or in a cache int8 "
            f"or float8_e4m3fn, got {array.dtype}; cast it to float32{view}"
        )
    if table is None:
        return frame.alike(name, array)
    if array.ndim != 4:
        raise ValueError(
            f"{name} must be a pool of shape {_POOL_SHAPES[frame.layout]}, as there "
            f"is a block_table, got {array.shape}"
        )
    array = array.swap(1, 2) if frame.layout == "bshd" else array
    check_axes(name, array.shape)
    return array


def _check_scale(
    frame: Frame, owner: str, given: Operand, table: Any, value: Any
) -> tuple[Operand | None, Any]:
    """Sort the scale of k or v, as the caller gave them, into an array or a number."""
    name, expected = f"{owner}_scale", given.shape[:-1]
    if given.dtype not in EIGHT_BITS:
        if value is not None:
            raise TypeError(
                f"{name} goes only with int8 or float8_e4m3fn, and {owner} is "
                f"{given.dtype}; leave it out, or see quantize"
            )
        return None, None
    if value is None:
        raise TypeError(
            f"{name} must be given, as {owner} is {given.dtype}: pass the scale from "
            "quantize, or 1.0 if the values stand for themselves"
        )
    if not isinstance(value, (Operand, list, tuple)):
        return None, apply(number, name, value, frame.acc_dtype)
    scale = frame.floats(name, value)
    if scale.ndim and not broadcasts(scale.shape, expected):
        raise ValueError(
            f"{name} must be a number, or have {owner}'s shape without its last axis, "
            f"{expected}, where axes of size 1 broadcast, got {scale.shape}"
        )
    scale = frame.place(scale).expand(len(expected) - scale.ndim)
    if table is None:
        scale = frame.add_axes(scale)
    swaps = frame.seq_major if table is None else frame.layout == "bshd"
    return scale.swap(-2, -1) if swaps else scale, None


def _check_table(frame: Frame, pool: Operand, value: Any) -> Operand:
    table = frame.integers("block_table", value)
    if not (table.ndim and broadcasts(table.shape[:-1], frame.batch)):
        shape = "".join(f"{size}, " for size in frame.batch) + "n"
        shape += "" if frame.batch else ","
        cure = "" if frame.batch else "; packed requests share one flat table"
        raise ValueError(
            f"block_table must have shape (*batch, n) = ({shape}), where axes of "
            f"size 1 broadcast, got {table.shape}{cure}"
        )
    check_product("block_table", "keys in its pages", table.shape[-1], pool.shape[2])
    apply(_check_entries, table, table.library, pool)
    return frame.place_indices(table).expand(frame.lead.ndim - 2 - table.ndim)


def _check_entries(table: Array, library: Library, pool: Array) -> None:
    last = greatest(table, library)
    if last is not None and last >= pool.shape[0]:
        raise ValueError(
            f"block_table must name pages below {pool.shape[0]}, the size of the pool, "
            f"or be negative where there is none, got {last}"
        )
