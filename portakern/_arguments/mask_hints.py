"""Say what a mask of the wrong shape was likely meant to be, and how to get that."""

from collections.abc import Iterator
from math import prod

from portakern._arguments.frame import broadcasts

Shape = tuple[int, ...]

_NAMES = "batch", "q_heads", "q_len", "kv_len"
# The axes that people's masks have, commonest first, as places in `_NAMES`.
_FORMS = (0, 3), (0, 2, 3), (1, 2, 3), (0, 1, 3), (1, 3)


def mask_hint(mask: str, shape: Shape, full: Shape, kv_heads: int) -> str:
    """`mask` spells the argument as an array, and `full` is what it must fit."""
    cures: dict[str, str] = {}
    for meaning, cure in _readings(mask, shape, full, kv_heads):
        cures.setdefault(cure, meaning)
    if cures:
        return "".join(f"; if it is {x}, pass {cure}" for cure, x in cures.items())
    # No rearrangement helps, and which keys to add or drop only the caller knows.
    names = (*["batch"] * (len(full) - 3), *_NAMES[1:])[-len(full) :]
    known = len(shape) if len(shape) == len(full) else min(len(shape), 2)
    for axis in range(-1, -known - 1, -1):
        if shape[axis] not in (full[axis], 1):
            return (
                f"; its axis {axis} is {shape[axis]}, but {names[axis]} is {full[axis]}"
            )
    return ""


def _readings(
    mask: str, shape: Shape, full: Shape, kv_heads: int
) -> Iterator[tuple[str, str]]:
    extra = len(shape) - len(full)
    if extra > 0 and prod(shape[:extra]) == 1 and broadcasts(shape[extra:], full):
        yield "led by extra axes", f"{mask}[{', '.join('0' * extra)}]"
    if shape[-2:] == (full[-1], full[-2]) and (
        len(shape) == 2 or broadcasts(shape[:-2], full[:-2])
    ):
        yield "(..., kv_len, q_len)", f"{mask}.swapaxes(-2, -1)"
    if len(full) == 2:
        return

    *batch, q_heads, q_len, kv_len = full
    places = (tuple(range(len(batch))), *((len(batch) + i,) for i in range(3)))
    for form in _FORMS:
        axes = [axis for i in form for axis in places[i]]
        if (batch or 0 not in form) and broadcasts(shape, tuple(full[i] for i in axes)):
            index = [":" if axis in axes else "None" for axis in range(len(full))]
            while index[-1] == ":":
                index.pop()
            meaning = ", ".join(_NAMES[i] for i in form)
            yield f"({meaning})", f"{mask}[{', '.join(index)}]"
    flat = prod(batch) * q_heads
    if (
        flat > max(*batch, q_heads, 1)
        and shape[:1] == (flat,)
        and broadcasts(shape[1:], full[-2:])
    ):
        target = (*batch, q_heads, *shape[1:])
        yield "(batch * q_heads, q_len, kv_len)", f"{mask}.reshape({target})"
    if broadcasts(shape, (*batch, q_len, q_heads, kv_len)):
        yield "(batch, q_len, q_heads, kv_len)", f"{mask}.swapaxes(-3, -2)"
    if broadcasts(shape, (*batch, kv_heads, q_len, kv_len)) and kv_heads:
        each = f"[h // {q_heads // kv_heads} for h in range({q_heads})]"
        yield "(batch, kv_heads, q_len, kv_len)", f"{mask}[..., {each}, :, :]"
