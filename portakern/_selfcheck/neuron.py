"""Probes of what only a Neuron device can tell: how its frameworks take the kernels.

Each returns a short text, which starts with "not tried" if it cannot run here. If it
fails, it raises an error that says what is broken and how to do without it.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from portakern._contract.dtypes import Array
from portakern._ops.attention import attention
from portakern._ops.backward import attention_backward

_LIMIT = 1e-3  # for gradients in float32, on inputs of about 1
_Q_SHAPE, _KV_SHAPE = (1, 4, 16, 32), (1, 2, 24, 32)


class _AbsentError(Exception):
    """A framework or its device is not here."""


def _torch() -> tuple[Any, str, str]:
    """Give the module, the device and the compiler."""
    if find_spec("torch_neuronx") is None:
        raise _AbsentError("torch-neuronx is not installed")
    importlib.import_module("torch_neuronx")
    return importlib.import_module("torch"), "neuron", "neuron"


def _jax() -> Any:
    if find_spec("jax") is None or find_spec("libneuronxla") is None:
        raise _AbsentError("jax-neuronx is not installed")
    jax = importlib.import_module("jax")
    try:
        jax.devices("neuron")
    except RuntimeError as error:  # Another framework may hold the cores.
        raise _AbsentError(f"JAX cannot open a Neuron device ({error})") from error
    return jax


def _inputs() -> list[Array]:
    """Give ``dout``, ``q``, ``k``, ``v`` and a boolean mask."""
    rng = np.random.default_rng(0)
    shapes = _Q_SHAPE, _Q_SHAPE, _KV_SHAPE, _KV_SHAPE
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    mask = rng.random((_Q_SHAPE[2], _KV_SHAPE[2])) < 0.7
    mask[:, 0] = True
    return [*arrays, mask]


def _attend(q: Array, k: Array, v: Array, mask: Array, backend: str = "nki") -> Any:
    return attention(q, k, v, mask=mask, causal=True, return_lse=True, backend=backend)


def _compare(results: Sequence[Array]) -> str:
    """Judge ``out``, ``lse`` and the gradients. A misread mask may spare ``out``."""
    dout, q, k, v, mask = _inputs()
    out, lse = _attend(q, k, v, mask, "portable")
    options = {"mask": mask, "causal": True, "backend": "portable"}
    exact = out, lse, *attention_backward(dout, q, k, v, out, lse, **options)
    names = "out", "lse", "dq", "dk", "dv"
    errors = {
        name: np.abs(result - expected).max()
        for name, result, expected in zip(names, results, exact, strict=True)
    }
    if wrong := [f"{n} by {e:.1e}" for n, e in errors.items() if not e <= _LIMIT]:
        raise ValueError(f"the results are off: {', '.join(wrong)}")
    return f"ok, within {max(errors.values()):.1e}"


def _through_torch(compiled: bool) -> str:
    torch, device, compiler = _torch()
    dout, *leaves, mask = (torch.from_numpy(x).to(device) for x in _inputs())
    attend: Callable[..., Any] = _attend
    if compiled:
        attend = torch.compile(attend, backend=compiler, fullgraph=True, dynamic=False)
    out, lse = attend(*(x.requires_grad_() for x in leaves), mask)
    gradients = torch.autograd.grad(out, leaves, dout)
    return _compare([x.detach().cpu().numpy() for x in (out, lse, *gradients)])


def _through_jax(jitted: bool) -> str:
    jax = _jax()

    def both_passes(dout: Array, q: Array, k: Array, v: Array, mask: Array) -> Any:
        out, pull, lse = jax.vjp(partial(_attend, mask=mask), q, k, v, has_aux=True)
        return out, lse, *pull(dout)

    run = jax.jit(both_passes) if jitted else both_passes
    return _compare([np.asarray(x) for x in run(*map(jax.numpy.asarray, _inputs()))])


def _probe(run: Callable[[bool], str], compiled: bool, meaning: str) -> str:
    try:
        return run(compiled)
    except _AbsentError as reason:
        return f"not tried: {reason}"
    except Exception as error:
        raise RuntimeError(f"{meaning} ({type(error).__name__}: {error})") from error


_EAGER = 'the kernels fail on this framework\'s arrays; pass backend="portable"'
_TORCH_COMPILE = (
    'torch.compile(backend="neuron") cannot take the kernels; wrap the calls in '
    "torch.compiler.disable"
)
_JAX_JIT = (
    "the kernels fail under jax.jit, which compiles too late for a fallback; "
    'pass backend="portable" there'
)

PROBES: dict[str, Callable[[], str]] = {
    "torch, with a boolean mask": partial(_probe, _through_torch, False, _EAGER),
    "torch.compile": partial(_probe, _through_torch, True, _TORCH_COMPILE),
    "JAX, with a boolean mask": partial(_probe, _through_jax, False, _EAGER),
    "jax.jit": partial(_probe, _through_jax, True, _JAX_JIT),
}
