"""The adapter for PyTorch. Autograd and compilers see each call as one operator."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, cast

import array_api_compat.torch
import torch
from torch.compiler import is_compiling, is_exporting

from portakern._contract.calls import (
    AttentionCall,
    BackwardCall,
    Call,
    Results,
    RopeCall,
)
from portakern._contract.dtypes import Array
from portakern._contract.fields import arrays_of, complete, replace
from portakern._dispatch import Route
from portakern._libraries.gradients import (
    OF_FLOAT8,
    OF_SLOPES,
    Pullback,
    gives_rest,
    needs_rest,
    with_constant_float8,
)
from portakern._libraries.numpy import LIBRARY as NUMPY
from portakern._libraries.torch import flops
from portakern._libraries.torch.autocast import without_autocast
from portakern._libraries.torch.eager import (
    EagerTorch,
    is_tracing,
    is_transforming,
)
from portakern._libraries.torch.encoding import decode, encode
from portakern._libraries.torch.merge import recorded_merge
from portakern._libraries.torch.neuron import expose_kernels
from portakern._libraries.torch.quantize import recorded_quantize
from portakern._libraries.torch.refusals import Constant, refuse_gradient
from portakern._libraries.torch.views import ORDINARY


class TorchLibrary(EagerTorch):
    saves_inputs = True

    def run(self, route: Route, call: Call) -> Results:
        if not isinstance(call, RopeCall) and _need_grad(call.scoring.alibi_slopes):
            raise TypeError(OF_SLOPES)
        # Transforms come first: in forward mode, the operator would give no tangent.
        if is_transforming():
            return super().run(route, with_constant_float8(self, call))
        if not _is_recorded(*arrays_of(call).values()):
            return super().run(route, call)
        asked = complete(call)
        if needs_rest(call) and _may_train(*arrays_of(call).values()):
            asked = replace(asked, return_rest=True)
        if not is_compiling():
            flops.tell_counters(torch.ops.portakern.run)
        results = torch.ops.portakern.run(*encode(asked), route.requested)
        return tuple(results[: len(call.results)])

    def attempt(self, route: Route, call: Call, backend: str) -> Results:
        # Only now is the back end known: an exported program may have been moved.
        returns = isinstance(call, AttentionCall) and call.return_rest
        takes = isinstance(call, BackwardCall) and call.lse_rest is not None
        if not (returns or takes) or gives_rest(backend, call):
            return super().attempt(route, call, backend)
        plain = replace(call, return_rest=False, lse_rest=None)
        results = super().attempt(route, plain, backend)
        return (*results, torch.zeros_like(results[1])) if returns else results

    def merge(
        self, outs: Results, lses: Results, sinks: Array | None, seq_major: bool
    ) -> Results:
        arguments = outs, lses, sinks, seq_major
        if results := self.call_on_views(NUMPY.merge, arguments, {}):
            return cast(Results, results)
        # Neither a transform nor an exported program would keep our backward pass.
        if is_transforming() or is_exporting() or not _need_grad(*outs, *lses, sinks):
            return super().merge(*arguments)
        return recorded_merge(outs, lses, sinks)

    def quantize(self, x: Array, dtype: str) -> Results:
        if is_transforming() or not _is_recorded(x):
            return super().quantize(x, dtype)
        return recorded_quantize(x, dtype)

    def constant(self, array: Array, refusal: str) -> Array:
        """Outside a transform, the operators refuse for themselves."""
        if not is_transforming():
            return array
        return Constant.apply(array, refusal)  # type: ignore[no-untyped-call]

    def spare(self, array: Array, *arguments: Array) -> Array:
        return array.clone() if _may_train(*arguments) else array


LIBRARY = TorchLibrary(array_api_compat.torch)


def _need_grad(*tensors: Array | None) -> bool:
    recording = torch.is_grad_enabled()
    return recording and any(x is not None and x.requires_grad for x in tensors)


def _may_train(*tensors: Array) -> bool:
    # An exported program may be trained, whatever its example inputs were.
    return _need_grad(*tensors) or is_exporting()


def _is_recorded(*tensors: Array) -> bool:
    recording = torch.is_grad_enabled()
    return is_tracing() or any(
        type(x) not in ORDINARY or (recording and x.requires_grad) for x in tensors
    )


@torch.library.custom_op("portakern::run", mutates_args=())
def _run(
    tensors: Sequence[torch.Tensor],
    ints: Sequence[int],
    floats: Sequence[float],
    spelling: str,
    backend: str | None,
) -> list[torch.Tensor]:
    call = decode(tensors, ints, floats, spelling)
    route = _route(backend, spelling, *ints, *[(x.shape, x.dtype) for x in tensors])
    results = EagerTorch.run(LIBRARY, route, call)
    return [
        _laid_out(result.to(getattr(torch, dtype)), seq_major)
        for result, (_, dtype, seq_major) in zip(results, call.results, strict=True)
    ]


@lru_cache(maxsize=256)
def _route(backend: str | None, *signature: object) -> Route:
    return Route(backend)


@_run.register_fake
def _describe(tensors: Any, ints: Any, floats: Any, spelling: str, _: Any) -> Any:
    return [
        _laid_out(tensors[0].new_empty(shape, dtype=getattr(torch, dtype)), seq_major)
        for shape, dtype, seq_major in decode(tensors, ints, floats, spelling).results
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
    blank = decode(range(len(tensors)), ints, floats, spelling)
    places = arrays_of(blank)
    ctx.names = sorted(places, key=places.__getitem__)
    arrays = dict(zip(ctx.names, tensors, strict=True))
    asked = [name for name, tensor in arrays.items() if tensor.requires_grad]
    ctx.refused = [name for name in asked if arrays[name].dtype is torch.float8_e4m3fn]
    wanted = tuple(name for name in asked if name not in ctx.refused)
    ctx.pullback = Pullback(LIBRARY, _vjp, backend, blank, wanted)
    arrays, results = ctx.pullback.to_save(arrays, output)
    # Programs that learn a mask, or train sparse attention, may overwrite the results.
    ctx.saves_copies = "mask" in wanted or "indices" in places
    if ctx.saves_copies:
        results = [x.detach().clone() for x in results]
    ctx.saved_names = list(arrays)
    ctx.no_gradients = [None if numbers else [] for numbers in (ints, floats)]
    ctx.save_for_backward(*arrays.values(), *results)


def _backward(ctx: Any, douts: list[torch.Tensor]) -> tuple[Any, ...]:
    # Their storage may have been freed since.
    saved = [LIBRARY.accept("a saved tensor", x) for x in ctx.saved_tensors]
    douts = [x if x.layout is torch.strided else x.to_dense() for x in douts]
    douts = [LIBRARY.accept("a gradient", dout) for dout in douts]
    arrays = dict(zip(ctx.saved_names, saved, strict=False))
    results = saved[len(arrays) :]
    if ctx.saves_copies and torch.is_grad_enabled():
        results = []  # A second derivative cannot pass through copies.
    gradients = {
        name: refuse_gradient(douts, arrays[name].shape, arrays[name].dtype, OF_FLOAT8)
        for name in ctx.refused
    }
    if ctx.pullback.wanted:
        with without_autocast(douts[0]):
            gradients |= ctx.pullback(arrays, results, douts)
    return [gradients.get(name) for name in ctx.names], *ctx.no_gradients, None, None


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


_run.register_autograd(_backward, setup_context=_save)
flops.register(torch.ops.portakern.run)
if find_spec("torch_neuronx") is not None:
    expose_kernels(_run, LIBRARY.native_backend)
