"""The public call that joins attention over disjoint sets of keys."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from portakern._arguments.casts import unmixed
from portakern._arguments.frame import Frame, Layout
from portakern._arguments.operands import per_head
from portakern._contract.dtypes import Array
from portakern._plans.signature import planned
from portakern._plans.tape import Operand, apply, type_name


@planned()
def merge_attention(
    outs: Sequence[Array],
    lses: Sequence[Array],
    *,
    sinks: Array | None = None,
    layout: Layout = "bhsd",
) -> tuple[Array, Array]:
    """Combine attention over disjoint sets of keys into attention over them all.

    Parameters
    ----------
    outs, lses : sequences of arrays
        The results of ``attention(..., return_lse=True)`` for each set of keys,
        computed without sinks. A part that saw no key changes nothing. For half
        precision, float32 parts (see ``out=``) avoid rounding twice.
    sinks : array, shape (q_heads,), optional
        As in `attention`. They are added once, here.
    layout : {"bhsd", "bshd"}
        The layout of `outs`.

    Returns
    -------
    out, lse : arrays
        As from `attention`, with the dtype of the parts.

    Examples
    --------
    >>> q, k = np.zeros((1, 4)), np.zeros((4, 4))
    >>> v = np.array([[1.0], [2.0], [3.0], [6.0]])
    >>> head = pk.attention(q, k[:3], v[:3], return_lse=True)
    >>> tail = pk.attention(q, k[3:], v[3:], return_lse=True)
    >>> out, lse = pk.merge_attention(*zip(head, tail))
    >>> out, np.exp(lse)
    (array([[3.]]), array([4.]))
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(
            "outs and lses must have one entry for each part, and at least one, "
            f"got {len(outs)} and {len(lses)}"
        )
    outs = unmixed(*outs)
    frame = Frame("outs[0]", outs[0], layout)
    outs = tuple([_check_part(frame, f"outs[{i}]", x) for i, x in enumerate(outs)])
    lses = tuple([frame.per_query(f"lses[{i}]", x) for i, x in enumerate(lses)])
    sinks = per_head(frame, "sinks", sinks)
    results = apply(frame.library.merge, outs, lses, sinks, frame.seq_major)
    out, lse = (outs[0].like(apply(itemgetter(i), results)) for i in range(2))
    return frame.leave(out), frame.drop_axes(lse)


def _parts(name: str, parts: object) -> tuple[Any, ...]:
    if not isinstance(parts, tuple):
        cure = f"; for a stack, pass list({name})" if isinstance(parts, Operand) else ""
        raise TypeError(
            f"{name} must be a list of arrays, got {type_name(parts)}{cure}"
        )
    return parts


def _check_part(frame: Frame, name: str, value: Any) -> Operand:
    part = frame.main(name, value)
    if part.dtype != frame.dtype:
        raise TypeError(
            f"{name} must be {frame.dtype}, as outs[0] is, got {part.dtype}"
        )
    if part.shape != frame.lead.shape:
        raise ValueError(
            f"{name} must have shape {frame.given.shape}, as outs[0] has, "
            f"got {frame.caller_shape(part.shape)}"
        )
    return part
