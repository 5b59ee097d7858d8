"""Skip the checks and the planning when an attention or RoPE call repeats.

Decoding makes the same small call in every layer, and its arithmetic takes less
time than its checks. Those depend only on a *signature*: the arrays' types, shapes,
dtypes and strides, and the options, so long as these are plain Python values.
A shortcut checks what else may have changed, and in doubt returns None.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, cast

from numpy import ndarray

from portakern._arguments.destination import needs_no_care
from portakern._arguments.frame import Frame
from portakern._contract import (
    Array,
    AttentionCall,
    DeclinedError,
    PreparingBackend,
    RopeCall,
)
from portakern._dispatch import is_empty, load

Shortcut = Callable[..., Any]

_PLAIN = (type(None), bool, int, float, str)


@lru_cache(maxsize=256, typed=True)
def slot_for(*signature: Hashable) -> list[Shortcut]:
    """Return the list, empty at first, that holds a signature's shortcut."""
    return []


def find_slot(
    q: Array, k: Array, v: Array, options: tuple[Any, ...]
) -> list[Shortcut] | None:
    """Return the slot of a call on three NumPy arrays, if it can have one."""
    if not type(q) is type(k) is type(v):
        return None
    try:
        shapes = q.shape, k.shape, v.shape, k.strides, v.strides
        slot = slot_for(shapes, q.dtype, k.dtype, v.dtype, *options)
    except TypeError:  # An option is an array or a list, or is wrong.
        return None
    # The shortcut would skip swapping the bytes.
    return slot if slot or all(x.dtype.isnative for x in (q, k, v)) else None


def find_norm_slot(
    arrays: tuple[Array, ...], options: tuple[Any, ...]
) -> list[Shortcut] | None:
    """Likewise for the six arrays of `qk_norm_rope`, whose strides do not matter."""
    forms = [(x.shape, x.dtype) for x in arrays if type(x) is ndarray]
    if len(forms) < len(arrays):
        return None
    try:
        slot = slot_for(tuple(forms), *options)
    except TypeError:
        return None
    return slot if slot or all(x.dtype.isnative for x in arrays) else None


def is_repeatable(options: tuple[Any, ...], backend: str | None) -> bool:
    return backend in (None, "numba") and all(type(x) in _PLAIN for x in options)


def remember_attention(slot: list[Shortcut], frame: Frame, call: AttentionCall) -> None:
    """Keep the way through a call that has just passed its checks."""
    run = _prepare(frame, call)
    if run is None:
        return
    canonical, return_lse = _is_canonical(frame), call.return_lse
    shape = frame.caller_shape((*call.q.shape[:-1], call.v.shape[-1]))

    def shortcut(q: Array, k: Array, v: Array, out: Array | None) -> Any:
        if out is not None and not needs_no_care(out, shape, q.dtype, (q, k, v)):
            return None
        if canonical:
            results = run(q, k, v, out)
            return results if return_lse else results[0]
        view = None if out is None else frame.enter(out)
        view, lse = run(frame.enter(q), frame.enter(k), frame.enter(v), view)
        out = frame.leave(view) if out is None else out
        return (out, frame.drop_axes(lse)) if return_lse else out

    slot.append(shortcut)


def remember_rope(slot: list[Shortcut], frame: Frame, call: RopeCall) -> None:
    """The offset moves at every step, so it is left out of the signature."""
    run = _prepare(frame, call)
    if run is None:
        return
    canonical = _is_canonical(frame)
    last_offset = call.cos.shape[1] - call.xs[0].shape[2]

    def shortcut(
        x: Array, cos: Array, sin: Array, offset: int, out: Array | None
    ) -> Array | None:
        if not 0 <= offset <= last_offset:
            return None
        if out is not None and not _can_rotate_into(out, x, (cos, sin)):
            return None
        if canonical:
            return run(x, cos[None], sin[None], offset, out)
        view = None if out is None else frame.enter(out)
        view = run(frame.enter(x), cos[None], sin[None], offset, view)
        return frame.leave(view) if out is None else out

    slot.append(shortcut)


def remember_norm_rope(slot: list[Shortcut], frame: Frame, call: RopeCall) -> None:
    turn_q, turn_k = (
        _prepare(frame, call._replace(xs=(x,), weights=(weight,)))
        for x, weight in zip(call.xs, call.weights or (), strict=True)
    )
    if turn_q is None or turn_k is None:
        return
    last_offset = call.cos.shape[1] - call.xs[0].shape[2]
    enter, leave = frame.enter, frame.leave

    def shortcut(arrays: tuple[Array, ...], offset: int, out: Any) -> Any:
        if not 0 <= offset <= last_offset:
            return None
        q, k, q_weight, k_weight, cos, sin = arrays
        rows = cos[None], sin[None], offset
        if out is None:
            q = turn_q(enter(q), *rows, None, q_weight)
            return leave(q), leave(turn_k(enter(k), *rows, None, k_weight))
        if not _pair_needs_no_care(out, *arrays):
            return None
        turn_q(enter(q), *rows, enter(out[0]), q_weight)
        turn_k(enter(k), *rows, enter(out[1]), k_weight)
        return out

    slot.append(shortcut)


def _pair_needs_no_care(out: Any, q: Array, k: Array, *others: Array) -> bool:
    # Gathering a strided k could run out of memory after out[0] has been written.
    if type(out) is not tuple or len(out) != 2 or k.strides[-1] != k.itemsize:
        return False
    q_out, k_out = out
    if not _can_rotate_into(q_out, q, (k, *others)):
        return False
    return _can_rotate_into(k_out, k, (q, q_out, *others))


def _can_rotate_into(out: Array, x: Array, others: tuple[Array, ...]) -> bool:
    """RoPE's destination may be its own input, but may not merely overlap it."""
    return needs_no_care(out, x.shape, x.dtype, others if out is x else (x, *others))


def _prepare(frame: Frame, call: AttentionCall | RopeCall) -> Shortcut | None:
    if len(frame.batch) > 1 or is_empty(call):
        return None
    frame.lead = None  # The shortcut must not keep it alive.
    try:
        backend = cast(PreparingBackend, load("numba"))
        if isinstance(call, RopeCall):
            return backend.prepare_rope(call)
        return backend.prepare_attention(call)
    except DeclinedError:
        return None


def _is_canonical(frame: Frame) -> bool:
    return frame.rank == 4 and not frame.seq_major
