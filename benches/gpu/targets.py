"""The H100 speed targets, each checked and then timed beside PyTorch."""

import argparse
import json
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from benches.gpu import patterns, peers
from benches.gpu.caches import Storage
from benches.gpu.peers import EFFICIENT, FLASH, FORMULA
from benches.harness.checking import WrongResultError, check
from benches.harness.timing import Timing
from benches.harness.workload import ROTATIONS, Array, Inputs, Workload

OURS, COPY = "portakern", "copy"
_PEER_LENIENCY = 4  # Peers may round between steps.
_ROUNDS = 7
_draw = lru_cache(1)(Workload.make_inputs)  # Neighbouring cases share a shape.
_MOVED = ("q", "k", "v", "k_scale", "v_scale")


class Case(NamedTuple):
    name: str
    work: Workload
    rival: str  # a peer, or COPY for a copy that moves as many bytes
    target: float | None  # the rival's time over ours
    storage: Storage = Storage()  # of our k and v; peers get them contiguous
    pattern: Callable[[Workload], patterns.Pattern] | None = None


class Device(Protocol):
    """Where the race runs."""

    torch_name: str

    def put(self, array: Array) -> Any: ...

    def timer(self, call: Callable[[], object]) -> Callable[[], float]: ...

    def host_seconds(self, call: Callable[[], object]) -> float: ...


_attention = partial(Workload, "attention")
_backward = partial(Workload, "attention_backward")
_HALF = "bfloat16"
_STEPS = _attention(16, 32, 8, 1, 8192, 128, _HALF)
_GRID = 1, 4, 4, 128 * 128, 128 * 128, 32
_BLOCKS = 1, 16, 16, 8192, 8192, 128, _HALF
_MASKED_BLOCKS = partial(patterns.blocks, as_mask=True)

# Each moves more than the L2 cache holds, or computes for longer than Python takes.
CASES = [
    Case("RoPE", Workload("rope", 2, 32, 32, 8192, 8192, 128, _HALF), COPY, 0.8),
    Case(
        "RoPE, interleaved",
        Workload("rope", 1, 40, 40, 16384, 16384, 128, _HALF, "bshd", interleaved=True),
        COPY,
        0.8,
    ),
    Case(
        "QK-norm + RoPE",
        Workload("qk_norm_rope", 2, 32, 8, 8192, 8192, 128, _HALF, "bshd"),
        COPY,
        0.8,
    ),
    Case("decode, batched", _STEPS, COPY, 0.7),
    Case("decode, paged", _STEPS, COPY, 0.7, Storage(16)),
    Case("decode, paged and packed", _STEPS, COPY, 0.7, Storage(16, packed=True)),
    Case("decode, int8", _STEPS, COPY, None, Storage(eight_bits="int8")),
    Case("decode, paged float8", _STEPS, COPY, None, Storage(16, "float8_e4m3fn")),
    Case("decode, long", _attention(1, 32, 8, 1, 131072, 128, _HALF), COPY, 0.7),
    Case("decode, short", _attention(1, 32, 8, 1, 1024, 128, _HALF), FLASH, None),
    Case("encoder", _attention(8, 16, 16, 2048, 2048, 64, "float16"), FLASH, 1),
    Case("causal", _attention(2, 32, 8, 4096, 4096, 128, _HALF, causal=True), FLASH, 1),
    Case("backward", _backward(8, 16, 16, 2048, 2048, 64, "float16"), FLASH, 0.75),
    Case(
        "backward, causal",
        _backward(2, 32, 8, 4096, 4096, 128, _HALF, causal=True),
        FLASH,
        0.75,
    ),
    Case("float32", _attention(4, 16, 16, 2048, 2048, 64), EFFICIENT, 1),
    Case(
        "float32, causal",
        _attention(2, 16, 16, 4096, 4096, 128, causal=True),
        EFFICIENT,
        1,
    ),
    Case("float32 backward", _backward(4, 16, 16, 2048, 2048, 64), EFFICIENT, 1),
    Case(
        "indexer",
        Workload("lightning_indexer", 2, 64, 1, 1024, 8192, 128, "float16", top_k=2048),
        FORMULA,
        5,
    ),
    Case(
        "sparse attention",
        Workload("sparse_attention", 1, 16, 1, 2048, 8192, 128, _HALF, top_k=2048),
        FORMULA,
        None,
    ),
    *(
        Case(name, work, EFFICIENT, None, pattern=pattern)
        for name, work, pattern in (
            ("7 x 7 grid", _attention(*_GRID), patterns.neighborhood),
            ("7 x 7 grid, backward", _backward(*_GRID), patterns.neighborhood),
            (
                "a key for all, backward",
                _backward(*_GRID),
                patterns.crowded_neighborhood,
            ),
            ("blocks", _attention(*_BLOCKS), patterns.blocks),
            ("blocks, backward", _backward(*_BLOCKS), patterns.blocks),
            ("blocks as a mask", _attention(*_BLOCKS), _MASKED_BLOCKS),
        )
    ),
]


def race_all(cases: Sequence[Case], device: Device, path: Path) -> None:
    """Save the rows after each case, as this process may be cut off."""
    rows: dict[str, dict[str, Any]] = {
        case.name: {"status": None, "output": "not reached"} for case in cases
    }

    def save() -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(rows))
        draft.replace(path)

    save()
    for case in cases:
        try:
            rows[case.name] = {"status": 0} | race(case, device)
        except Exception:  # One case must not cost the others their turn.
            rows[case.name] = {"status": 1, "output": traceback.format_exc()}
        save()


def _bind(
    work: Workload, inputs: Inputs, pattern: patterns.Pattern | None, device: Device
) -> Callable[[], Any]:
    placed = {name: device.put(x) for name, x in inputs.items()}
    if "key_range" in placed:
        placed["key_range"] = tuple(placed["key_range"])
    return (
        pattern.bind(work, placed, device.put) if pattern else work.bind(placed, "cupy")
    )


def compile_kernels(case: Case, device: Device) -> None:
    """Make our call once, which leaves its kernels in CuPy's cache on disk."""
    inputs, _ = case.storage.store(case.work.make_inputs())
    _bind(case.work, inputs, case.pattern and case.pattern(case.work), device)()
    print(case.name)


def in_miniature(case: Case) -> Case:
    work = case.work
    small = replace(work, batch=2, q_heads=2 * work.group, kv_heads=2, dim=32)
    small = replace(small, q_len=1 if work.q_len == 1 else 48, kv_len=48)
    return case._replace(work=replace(small, top_k=min(work.top_k, 30)))


def race(case: Case, device: Device) -> dict[str, Any]:
    work = case.work
    inputs, plain = case.storage.store(_draw(work))
    tensors = peers.to_torch(plain, device.torch_name)
    if pattern := case.pattern and case.pattern(work):
        mask = peers.to_torch({"mask": pattern.mask(work)}, device.torch_name)["mask"]
        tensors["mask"] = mask.expand(work.batch, work.kv_heads, -1, -1)
    expected = peers.reference(work, tensors)
    ours = _bind(work, inputs, pattern, device)
    results = ours()
    results = results if isinstance(results, tuple) else (results,)
    on_host = (case.storage.unpack(work.in_layout(x.get())) for x in results)
    check(OURS, work, list(on_host), expected)

    calls, notes = _checked_peers(work, tensors, expected)
    calls[OURS] = ours
    if case.rival == COPY:
        # A copy reads and writes, as RoPE does. Decode only reads.
        size = sum(inputs[name].nbytes for name in _MOVED if name in inputs)
        size //= 1 if work.operation in ROTATIONS else 2
        source = tensors["q"].new_empty(size // tensors["q"].element_size()).normal_()
        calls[COPY] = partial(source.clone().copy_, source)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    timers = {name: device.timer(call) for name, call in calls.items()}
    for _ in range(_ROUNDS):
        for name, timer in timers.items():
            samples[name].append(timer())
    timings = {name: Timing.of(times) for name, times in samples.items()}
    rival = timings.get(case.rival)
    return {
        "name": case.name,
        "shape": f"{work}, {work.dtype}",
        "timings": {name: timing._asdict() for name, timing in timings.items()},
        "host_seconds": device.host_seconds(ours),
        "rival": case.rival,
        "speedup": rival and rival.median / timings[OURS].median,
        "target": case.target,
        "notes": notes,
    }


def _checked_peers(
    work: Workload, tensors: peers.Tensors, expected: list[Array]
) -> tuple[dict[str, Callable[[], object]], dict[str, str]]:
    """Return the peers that run and agree, and what was wrong with the others."""
    calls: dict[str, Callable[[], object]] = {}
    notes = {}
    for name, prepare in peers.contestants(work, tensors):
        try:
            with warnings.catch_warnings(action="ignore"):
                call = prepare()
                results = peers.to_numpy(call())
            if work.operation == "lightning_indexer":
                _check_rounded_selection(results[0], expected[0])
            else:
                check(name, work, results, expected, _PEER_LENIENCY)
        except (RuntimeError, WrongResultError) as error:
            notes[name] = str(error)
        else:
            calls[name] = call
    return calls, notes


def _check_rounded_selection(result: Array, expected: Array) -> None:
    """The formula rounds each product to a half, which moves keys across the cut."""
    rows = zip(*(x.reshape(-1, x.shape[-1]) for x in (expected, result)), strict=True)
    if (share := np.mean([np.isin(*pair) for pair in rows])) < 0.99:
        raise WrongResultError(f"the formula selects only {share:.1%} of the keys")


def main() -> None:
    from benches.gpu.device import CudaDevice

    parser = argparse.ArgumentParser(
        "python -m benches.gpu.targets", description=__doc__
    )
    parser.add_argument("--rehearse", action="store_true")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--json", type=Path, metavar="FILE")
    add("--compile", type=int, nargs=2, metavar=("SHARE", "SHARES"))
    options = parser.parse_args()
    cases = [in_miniature(CASES[0])] if options.rehearse else CASES
    device = CudaDevice("cpu" if options.rehearse else "cuda")
    if options.json:
        race_all(cases, device, options.json)
    else:
        share, shares = options.compile
        for case in cases[share::shares]:
            compile_kernels(case, device)


if __name__ == "__main__":
    main()
