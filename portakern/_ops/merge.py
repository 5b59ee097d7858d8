"""The public call that joins attention over disjoint sets of keys."""

from collections.abc import Sequence

from portakern._arguments.frame import Frame, Layout
from portakern._arguments.operands import check_sinks
from portakern._contract import Array, dtype_name
from portakern._libraries import find_library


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
    with Frame("outs[0]", outs[0], layout) as frame:
        outs = [_check_part(frame, f"outs[{i}]", out) for i, out in enumerate(outs)]
        lses = [frame.per_query(f"lses[{i}]", lse) for i, lse in enumerate(lses)]
        out, lse = frame.library.merge(outs, lses, check_sinks(frame, sinks))
        out = frame.library.xp.astype(out, frame.lead.dtype, copy=False)
        return frame.leave(out), frame.drop_axes(lse)


def _parts(name: str, parts: object) -> Sequence[Array]:
    if not isinstance(parts, Sequence):
        cure = (
            "" if find_library(parts) is None else f"; for a stack, pass list({name})"
        )
        raise TypeError(
            f"{name} must be a list of arrays, got {type(parts).__name__}{cure}"
        )
    return parts


def _check_part(frame: Frame, name: str, part: Array) -> Array:
    part = frame.main(name, part)
    if dtype_name(part) != frame.dtype:
        raise TypeError(
            f"{name} must be {frame.dtype}, as outs[0] is, got {dtype_name(part)}"
        )
    if part.shape != frame.lead.shape:
        raise ValueError(
            f"{name} must have shape {frame.caller_shape(frame.lead.shape)}, as "
            f"outs[0] has, got {frame.caller_shape(part.shape)}"
        )
    return part
