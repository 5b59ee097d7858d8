"""What PyTorch and transformers users get: ``python -m benches.sections.frameworks``.

``overhead`` times small calls on CPU tensors beside the same calls on NumPy arrays.
``modernbert`` times a whole encoder with our attention beside ``sdpa``.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch

import portakern as pk
from benches.harness import machine
from benches.harness.timing import Effort, format_seconds, take_turns
from portakern.integrations.transformers import register

OVERHEAD_TARGET = 25e-6
MODEL = "answerdotai/ModernBERT-base"
MODEL_AIM = 1.5
_HIDDEN_STATE_TOLERANCE = 1e-3
# A difference of two times needs both to see the same changes in the machine's speed.
_SHORT_TURNS = Effort(rounds=151, turn_seconds=0.005)


def _as_tensor(array: Any) -> torch.Tensor:
    dtype = getattr(torch, array.dtype.name)
    return torch.tensor(array.astype(np.float32), dtype=dtype)


def _small_calls(put: Callable[[Any], Any]) -> dict[str, Callable[[], Any]]:
    """One decoding step's calls: 9/3 heads of 64 channels, and 128 cached keys."""
    rng = np.random.default_rng(0)
    shapes = (1, 9, 1, 64), (1, 3, 128, 64), (1, 3, 128, 64)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    q, k, v = map(put, arrays)
    halves = [put(x.astype(ml_dtypes.bfloat16)) for x in arrays]
    # As transformers passes them.
    transposed = [x.swapaxes(1, 2) for x in halves]
    new_key, weight = put(arrays[1][:, :, -1:]), put(np.ones(64, np.float32))
    cos, sin = map(put, pk.rope_tables(128, 64))
    out = put(np.zeros(shapes[0], np.float32))
    return {
        "attention": partial(pk.attention, q, k, v, causal=True),
        "attention, bfloat16": partial(pk.attention, *halves, causal=True),
        "attention, transposed": partial(
            pk.attention, *transposed, causal=True, layout="bshd"
        ),
        "attention, out=": partial(pk.attention, q, k, v, causal=True, out=out),
        "rope": partial(pk.rope, q, cos, sin, offset=127),
        "rope, out=": partial(pk.rope, q, cos, sin, offset=127, out=out),
        "qk_norm_rope": partial(
            pk.qk_norm_rope, q, new_key, weight, weight, cos, sin, offset=127
        ),
    }


def _parts(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def overhead() -> None:
    on_arrays, on_tensors = _small_calls(np.copy), _small_calls(_as_tensor)
    print(f"{'Call':24}{'NumPy':10}{'PyTorch':10}{'More':10}Target")
    for name in on_arrays:
        calls = {"numpy": on_arrays[name], "torch": on_tensors[name]}
        expected = map(_as_tensor, _parts(calls["numpy"]()))
        if not all(map(torch.equal, _parts(calls["torch"]()), expected)):
            raise SystemExit(f"{name}: tensors and arrays give different results")
        plain, wrapped = (x.median for x in take_turns(calls, _SHORT_TURNS).values())
        times = (plain, wrapped, wrapped - plain, OVERHEAD_TARGET)
        verdict = "" if wrapped - plain <= OVERHEAD_TARGET else "missed"
        cells = "".join(f"{format_seconds(x):10}" for x in times)
        print(f"{name:24}{cells}{verdict}")


def modernbert(length: int, rounds: int) -> None:
    import transformers

    register()
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1000, 50_000, (1, length), generator=generator)
    states = {}

    def encode(implementation: str, length: int = length) -> None:
        model.set_attn_implementation(implementation)
        with torch.inference_mode():
            states[implementation] = model(tokens[:, :length]).last_hidden_state

    def checked_error() -> float:
        ours, theirs = states["portakern"], states["sdpa"]
        error = float((ours - theirs).norm() / theirs.norm())
        if not error <= _HIDDEN_STATE_TOLERANCE:
            raise SystemExit(f"the hidden states differ by {error:.2g}")
        return error

    calls = {name: partial(encode, name) for name in ("sdpa", "portakern")}
    for call in calls.values():
        call(min(length, 512))
    checked_error()
    timings = take_turns(calls, Effort(rounds, turn_seconds=0))
    print(f"{MODEL}, {length} tokens, transformers {transformers.__version__}")
    print(f"hidden states differ by {checked_error():.1e} of their norm")
    for name, timing in timings.items():
        spread = f" ±{timing.spread / 2:.0%}" if rounds > 1 else ""
        print(f"{name:12}{format_seconds(timing.median)}{spread}")
    speedup = timings["sdpa"].median / timings["portakern"].median
    print(f"speed-up    {speedup:.2f}x (it must exceed 1x; the aim is {MODEL_AIM}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=["overhead", "modernbert"])
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name, value in machine.describe("numba").items():
        print(f"{name}: {value}")
    with machine.thread_count(pk.get_num_threads()):
        if arguments.only != "modernbert":
            overhead()
        if arguments.only != "overhead":
            modernbert(arguments.tokens, arguments.rounds)


if __name__ == "__main__":
    main()
