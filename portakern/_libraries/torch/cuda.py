"""Run the CUDA kernels in PyTorch's own memory, and on its current stream."""

import torch
from torch._C._functorch import is_gradtrackingtensor

from portakern._contract.calls import Call, Results
from portakern._contract.dtypes import Array
from portakern._contract.fields import arrays_of, destinations, map_fields
from portakern._contract.gpu_memory import GpuMemory, memory_of
from portakern._dispatch import Route
from portakern._libraries.torch.views import check_storage, with_memory


def _cuda(index: int) -> torch.device:
    return torch.device("cuda", index)


class TorchMemory:
    def device(self, array: Array) -> int:
        return int(array.get_device())

    def locate(self, array: Array) -> tuple[int, tuple[int, ...]]:
        size = array.itemsize
        return array.data_ptr(), tuple([size * step for step in array.stride()])

    def empty(self, device: int, shape: tuple[int, ...], dtype: str) -> Array:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=_cuda(device))

    def workspaces(self, device: int, sizes: list[int]) -> tuple[object, list[int]]:
        tensors = [self.empty(device, (size,), "uint8") for size in sizes]
        return tensors, [x.data_ptr() for x in tensors]

    def stream(self, device: int) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)


_MEMORY: GpuMemory = TorchMemory()
memory_of.register(torch.Tensor, lambda _: _MEMORY)


def run_on_cuda(route: Route, call: Call) -> Results:
    tensors = arrays_of(call).values()
    for tensor in tensors:
        check_storage("a tensor", tensor)
    if any(map(_is_lazy, tensors)):
        call = map_fields(
            lambda x, _: with_memory(x).resolve_neg() if _is_lazy(x) else x, call
        )
    results = route.execute(call, "cupy")
    # Autograd refuses a saved tensor whose version has changed.
    torch._C._increment_version([x for x in destinations(call) if x is not None])
    return results


def _is_lazy(tensor: Array) -> bool:
    """Say whether its memory does not hold its values, or it has none of its own."""
    is_wrapper = is_gradtrackingtensor(tensor) or torch._is_functional_tensor(tensor)
    return bool(is_wrapper or tensor.is_neg())
