"""Time each drop-in beside its original, around the least size that it takes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import torch

import portakern as pk
from benches.harness import machine
from benches.harness.checking import WrongResultError
from benches.harness.race import OURS, compare
from benches.harness.section import Row, Settings
from benches.harness.timing import take_turns
from portakern._dispatch import Route
from portakern.integrations.jax import dot_product_attention
from portakern.integrations.torch import scaled_dot_product_attention

TARGET = 0.9  # for a call that is taken
_HEADS, _DIM = 8, 64
_TOLERANCE = 1e-4

Step = Callable[[], Any]


class Case(NamedTuple):
    name: str
    sides: Callable[..., tuple[Step, Step]]
    lengths: tuple[int, ...]
    q_len: int | None = None  # None is as many as the keys.
    training: bool = False


def _normal(*shapes: tuple[int, ...]) -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def _torch(q_len: int, kv_len: int, training: bool) -> tuple[Step, Step]:
    arrays = _normal(*((1, _HEADS, n, _DIM) for n in (q_len, kv_len, kv_len)))
    inputs = [torch.from_numpy(x).requires_grad_(training) for x in arrays]

    def step(attend: Callable[..., torch.Tensor]) -> Any:
        out = attend(*inputs)
        return torch.autograd.grad(out, inputs, inputs[0]) if training else (out,)

    original = torch.nn.functional.scaled_dot_product_attention
    return partial(step, scaled_dot_product_attention), partial(step, original)


def _jax(q_len: int, kv_len: int, training: bool) -> tuple[Step, Step]:
    arrays = _normal(*((1, n, _HEADS, _DIM) for n in (q_len, kv_len, kv_len)))
    inputs = jax.device_put(arrays)

    def compiled(attend: Callable[..., jax.Array]) -> Step:
        @jax.jit
        def step(*inputs: jax.Array) -> Any:
            out, pull = jax.vjp(attend, *inputs)
            return pull(inputs[0]) if training else (out,)

        return lambda: [x.block_until_ready() for x in step(*inputs)]

    return compiled(dot_product_attention), compiled(jax.nn.dot_product_attention)


CASES = [
    Case("PyTorch", _torch, (16, 128, 192)),
    Case("PyTorch, one query", _torch, (128, 2048, 4096), q_len=1),
    Case("PyTorch, train", _torch, (16, 512, 768), training=True),
    Case("JAX jit", _jax, (16, 64, 128)),
    Case("JAX jit, one query", _jax, (1024, 2048), q_len=1),
    Case("JAX jit, train", _jax, (16, 64, 128), training=True),
]


def measure(case: Case, length: int, settings: Settings) -> Row:
    q_len = case.q_len or length
    ours, original = case.sides(q_len, length, case.training)
    with mock.patch.object(
        Route, "execute", autospec=True, side_effect=Route.execute
    ) as run:
        results = ours()
    for x, y in zip(results, original(), strict=True):
        if not np.allclose(x, y, atol=_TOLERANCE):
            raise WrongResultError(f"{case.name} differs from its original")
    timings = take_turns(
        {OURS: ours, "original": original}, settings.effort.in_short_turns()
    )
    return {
        "name": case.name,
        "shape": f"1, {_HEADS}/{_HEADS}, {q_len} x {length}, {_DIM}",
        "taken": run.called,
        "target": TARGET if run.called else None,
    } | compare(timings.pop(OURS), timings)


def run(settings: Settings) -> Iterator[Row]:
    if settings.backend != "numba":
        raise SystemExit("drop-ins run on the default back end; leave out --backend")
    for case in CASES:
        for length in case.lengths if settings.selects(case.name) else ():
            with machine.thread_count(pk.get_num_threads()):
                row = measure(case, length, settings)
            yield row
