"""The steps that PyTorch's autocast and autograd need around the body of a plan."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from portakern._plans.tape import Operand, Plan, Tape

_AUTOCAST_DTYPES = ("float16", "bfloat16", "float32")  # It leaves float64 alone.


class TensorSteps:
    """Stands between a call's stand-ins and its body, if some stand for tensors."""

    def __init__(self, tape: Tape, values: Sequence[Any]) -> None:
        self._tape = tape
        self._tensors: list[Any] = [x for x in tape.arguments.values() if _is_tensor(x)]
        self._autocast = any(
            x.library.is_autocast(values[x.index]) for x in self._tensors
        )

    def arguments(self, names: Sequence[str], given: Sequence[Any]) -> list[Any]:
        """Return the stand-ins that the body is to see."""
        named, changed = dict(zip(names, given, strict=False)), {}
        if self._autocast:
            changed["k"], changed["v"] = _widened((named.get("k"), named.get("v")))
            if type(named.get("outs")) is tuple:
                changed["outs"] = _widened(named["outs"])
        if "cos" in named and named.get("out") is not None:
            # RoPE's results may overwrite inputs that its backward pass reads.
            for name in ("x", "q", "k"):
                if name in named and _is_tensor(x := named[name]):
                    changed[name] = x.then(x.library.spare, *self._tensors)
        return [changed.get(name, x) for name, x in zip(names, given, strict=True)]

    def results(self, returned: Any) -> Any:
        """Give ``attention_backward``'s gradients the dtypes of what was widened."""
        given = self._tape.arguments
        if not (self._autocast and "dout" in given):
            return returned
        dq, dk, dv = returned
        k, v = given["k"].dtype, given["v"].dtype
        return returned if k == v else (dq, _cast(dk, k), _cast(dv, v))

    def around(self, plan: Plan) -> Plan:
        if not self._autocast:
            return plan
        return partial(self._tensors[0].library.outside_autocast, plan)


def _is_tensor(value: object) -> bool:
    return isinstance(value, Operand) and value.library.name == "torch"


def _widened(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    """Bring arrays that must share a dtype to the only one that holds any two."""
    if not all(_is_tensor(x) and x.dtype in _AUTOCAST_DTYPES for x in arrays):
        return arrays
    if all(x.dtype == arrays[0].dtype for x in arrays):
        return arrays
    return tuple([_cast(x, "float32") for x in arrays])


def _cast(array: Operand, dtype: str) -> Operand:
    library: Any = array.library
    return array.then(library.cast, dtype, dtype=dtype)
