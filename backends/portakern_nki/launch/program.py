"""Have NKI build and run a kernel, or decline."""

import functools
from collections.abc import Callable
from typing import Any

import nki

from portakern._contract.backend import DeclinedError
from portakern._contract.calls import Results
from portakern_nki.launch.arrays import dense

_jit = functools.cache(nki.jit)
# A build may take minutes to fail, so each program is tried only once.
_failures: dict[tuple[object, ...], str] = {}


def launch(kernel: Callable[..., Results], *arguments: Any) -> Results:
    """Run a kernel. NKI compiles it anew for other shapes, dtypes or constants."""
    if _failures and (reason := _failures.get(_program(kernel, arguments))):
        raise DeclinedError(reason)
    operands = [dense(x) for x in arguments]
    try:
        results = _jit(kernel)(*operands)
    except Exception as error:
        # NKI's errors have no common class. Kernels write only to new tensors, so
        # nothing is lost, and the portable back end can still answer.
        kind = type(error).__name__
        reason = (
            f"NKI could not build or run the {kernel.__name__} kernel: {kind}: {error}"
        )
        if not kind.endswith("MemoryError"):  # There may be room next time.
            _failures[_program(kernel, arguments)] = reason
        raise DeclinedError(reason) from error
    return tuple(x[0] if x.ndim > 4 else x for x in results)  # See `cores.Work`.


def _program(kernel: object, arguments: tuple[Any, ...]) -> tuple[object, ...]:
    return kernel, *(
        (type(x), tuple(x.shape), x.dtype) if hasattr(x, "shape") else x
        for x in arguments
    )
