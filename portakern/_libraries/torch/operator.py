"""Every call as one PyTorch operator, which autograd and `torch.compile` can see.

An operator takes only flat lists, so a call record travels as its tensors, its
numbers, and a *spelling*: one word for each record, tuple and field.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from portakern._contract import Array, Call, KeyRange, Results, RopeCall, Scoring
from portakern._dispatch import OPERATIONS
from portakern._libraries.gradients import Pullback
from portakern._results import complete, expected_results

_RECORDS: dict[str, Any] = {
    kind.__name__: kind for kind in (*OPERATIONS, Scoring, KeyRange)
}
_CONSTANTS = {"None": None, "True": True, "False": False}


def run_as_operator(call: Call, backend: str | None) -> Results:
    if isinstance(call, RopeCall) and call.out is not None:
        # The results may overwrite the inputs, which the backward pass may need.
        call = call._replace(xs=tuple([x.clone() for x in call.xs]))
    leaves: dict[str, list[Any]] = {"tensor": [], "int": [], "float": []}
    spelling = _spell(complete(call), leaves)
    tensors, ints, floats = leaves.values()
    return tuple(torch.ops.portakern.run(tensors, ints, floats, spelling, backend))


def _spell(value: Any, leaves: dict[str, list[Any]]) -> str:
    if isinstance(value, tuple):
        fields = [_spell(field, leaves) for field in value]
        return " ".join([type(value).__name__, str(len(value)), *fields])
    if value is None or isinstance(value, bool):
        return str(value)
    if isinstance(value, torch.Tensor):
        word = "tensor"
    else:
        word = "float" if isinstance(value, (float, torch.SymFloat)) else "int"
    leaves[word].append(value)
    return word


def _rebuild(
    tensors: Sequence[Array],
    ints: Sequence[int],
    floats: Sequence[float],
    spelling: str,
) -> Any:
    leaves: dict[str, Iterator[Any]]
    leaves = {"tensor": iter(tensors), "int": iter(ints), "float": iter(floats)}
    words = iter(spelling.split())

    def read() -> Any:
        word = next(words)
        if word in _CONSTANTS:
            return _CONSTANTS[word]
        if word in leaves:
            return next(leaves[word])
        fields = [read() for _ in range(int(next(words)))]
        return tuple(fields) if word == "tuple" else _RECORDS[word](*fields)

    return read()


def _library() -> Any:
    from portakern._libraries.torch.adapter import LIBRARY

    return LIBRARY


# A CUDA graph may hold only PyTorch's memory, and the kernels use CuPy's.
@torch.library.custom_op(
    "portakern::run", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _run(
    tensors: Sequence[torch.Tensor],
    ints: Sequence[int],
    floats: Sequence[float],
    spelling: str,
    backend: str | None,
) -> list[torch.Tensor]:
    call = _rebuild(tensors, ints, floats, spelling)
    results = _library().compute(call, backend)
    return [
        _laid_out(result, expected.seq_major)
        for result, expected in zip(results, expected_results(call), strict=True)
    ]


@_run.register_fake
def _describe(
    tensors: Sequence[torch.Tensor],
    ints: Sequence[int],
    floats: Sequence[float],
    spelling: str,
    backend: str | None,
) -> list[torch.Tensor]:
    return [
        _laid_out(tensors[0].new_empty(shape, dtype=getattr(torch, dtype)), seq_major)
        for shape, dtype, seq_major in expected_results(
            _rebuild(tensors, ints, floats, spelling)
        )
    ]


def _laid_out(tensor: torch.Tensor, seq_major: bool) -> torch.Tensor:
    """Give a result the strides that the compiler was promised."""
    if seq_major:
        tensor = tensor.transpose(1, 2).contiguous().transpose(1, 2)
    else:
        tensor = tensor.contiguous()
    # Autograd forbids writing to an operator's result if it is a view.
    return tensor.detach()


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    tensors, ints, floats, spelling, backend = inputs
    form = _rebuild([...] * len(tensors), ints, floats, spelling)
    wanted = tuple(tensor.requires_grad for tensor in tensors)
    ctx.pullback = Pullback(_library(), _vjp, backend, form, wanted)
    ctx.no_gradients = [None if numbers else [] for numbers in (ints, floats)]
    ctx.save_for_backward(*ctx.pullback.to_save(tensors, output))


def _backward(ctx: Any, douts: list[torch.Tensor]) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    for tensor in saved:  # Its storage may have been freed since.
        if tensor is not None:
            _library().accept("a saved tensor", tensor)
    for dout in douts:
        _library().accept("a gradient", dout)
    with without_autocast(douts[0]):
        gradients = ctx.pullback(saved, tuple(douts))
    return gradients, *ctx.no_gradients, None, None


def _vjp(function: Callable[..., Results], *inputs: Array) -> tuple[Results, Any]:
    """Stand in for ``torch.func.vjp``, which refuses hooks such as ``save_on_cpu``."""
    again = torch.is_grad_enabled()  # Is this backward pass to be differentiated?
    with torch.inference_mode(False), torch.enable_grad():
        # Views keep apart the gradients of a tensor that was passed twice.
        variables = [x.view_as(x) for x in inputs]
        results = function(*variables)

    def pull(douts: Results) -> Results:
        used = [i for i, result in enumerate(results) if result.requires_grad]
        outputs, seeds = ([each[i] for i in used] for each in (results, douts))
        return torch.autograd.grad(
            outputs, variables, seeds, create_graph=again, materialize_grads=True
        )

    return results, pull


def without_autocast(like: Array) -> AbstractContextManager[Any]:
    """Keep the sums of array code from running in half precision."""
    if not torch.amp.is_autocast_available(like.device.type):
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


_run.register_autograd(_backward, setup_context=_save)
