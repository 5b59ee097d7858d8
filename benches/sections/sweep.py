"""Look for cliffs: vary one or two factors at a time around a few central shapes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benches.harness.race import Case, race
from benches.harness.section import Row, Settings
from benches.harness.timing import QUICK
from benches.harness.workload import ROTATIONS, Workload

FLOOR = 0.95  # No point should be slower than this, beside the fastest peer.

CENTRES = {
    "encoder": Workload("attention", 1, 8, 8, 512, 512, 64),
    "causal": Workload("attention", 1, 16, 4, 512, 512, 64, causal=True),
    "decode": Workload("attention", 1, 16, 4, 1, 4096, 128, causal=True),
    "backward": Workload("attention_backward", 1, 4, 4, 512, 512, 64, causal=True),
    "rope": Workload("rope", 1, 16, 16, 1024, 1024, 128),
    "qk-norm": Workload("qk_norm_rope", 1, 16, 4, 512, 512, 128),
    "indexer": Workload("lightning_indexer", 1, 32, 1, 32, 4096, 128, top_k=512),
    "sparse": Workload("sparse_attention", 1, 16, 1, 64, 8192, 128, top_k=512),
}
_ATTENTION = ("encoder", "causal", "decode")
_DIMS = (16, 32, 64, 72, 80, 96, 128, 192, 256)
_LENGTHS = (16, 64, 256, 1024, 4096, 16384)
_FEW_ROWS = 8  # With no more queries per key head, memory is the limit.


def _point(centre: str, label: str, threads: int | None = None, **changes: Any) -> Case:
    work = replace(CENTRES[centre], **changes)
    case = Case(f"{centre}: {label}", work, FLOOR, threads=threads)
    if work.operation in ROTATIONS:
        return case._replace(limit="copy")
    if work.operation == "attention" and work.q_len * work.group <= _FEW_ROWS:
        return case._replace(limit="read")
    return case


def _vary(centre: str, factor: str, values: tuple[Any, ...]) -> Iterator[Case]:
    for value in values:
        if value != getattr(CENTRES[centre], factor):
            yield _point(centre, f"{factor}={value}", **{factor: value})


def points() -> list[Case]:
    return [*_every_operation(), *_attention(), *_other_operations()]


def _every_operation() -> Iterator[Case]:
    for centre in CENTRES:
        yield _point(centre, "centre")
        yield _point(centre, "threads=1", threads=1)
        yield from _vary(centre, "layout", ("bshd",))
        yield from _vary(centre, "dtype", ("float16", "bfloat16", "float64"))


def _attention() -> Iterator[Case]:
    for centre in _ATTENTION:
        yield from _vary(centre, "dim", _DIMS)
        yield from _vary(centre, "mask", ("bool", "float"))
        yield from _vary(centre, "softcap", (30.0,))
    for centre in ("causal", "decode"):
        for group in (1, 2, 8, 16):
            yield _point(centre, f"group={group}", kv_heads=16 // group)
    for length in _LENGTHS:
        # Fewer heads at greater lengths keep each point's time in bounds.
        heads = min(max(4096 // length, 1), 8)
        sizes: dict[str, Any] = {"q_len": length, "kv_len": length}
        sizes |= {"q_heads": heads, "kv_heads": heads}
        yield _point("causal", f"length={length}", **sizes)
        if length < _LENGTHS[-1]:
            yield _point("encoder", f"length={length}", **sizes)
    yield from _vary("decode", "kv_len", _LENGTHS)
    yield from _vary("decode", "q_len", (2, 3, 4, 8, 16, 32, 64))
    for q_len in (4, 8, 16):
        yield _point("decode", f"q_len={q_len}, group=1", q_len=q_len, q_heads=4)
    yield _point("decode", "batch=16, kv_len=256", batch=16, kv_len=256)
    for centre in _ATTENTION:
        for dtype in ("bfloat16", "float64"):
            yield _point(centre, f"dim=72, {dtype}", dim=72, dtype=dtype)
        yield _point(centre, "bshd, float16", layout="bshd", dtype="float16")
    for dtype in ("float16", "bfloat16"):
        yield _point("decode", f"q_len=8, {dtype}", q_len=8, dtype=dtype)


def _other_operations() -> Iterator[Case]:
    for dtype in ("float16", "bfloat16"):
        yield _point("rope", f"interleaved, {dtype}", interleaved=True, dtype=dtype)
    yield from _vary("backward", "dim", (16, 80, 128, 256))
    yield _point("backward", "group=4", kv_heads=1)
    yield _point("backward", "length=64", batch=16, q_len=64, kv_len=64)
    yield from _vary("rope", "dim", (16, 72, 80, 256))
    yield from _vary("rope", "interleaved", (True,))
    for centre in ("rope", "qk-norm"):
        yield _point(centre, "length=1", q_len=1, kv_len=1)
    yield _point("indexer", "q_len=1, kv_len=65536", q_len=1, kv_len=65536)
    yield from _vary("indexer", "q_heads", (16, 64))
    yield from _vary("sparse", "q_heads", (1, 64))
    yield from _vary("sparse", "q_len", (1,))


def run(settings: Settings) -> Iterator[Row]:
    # There are too many points for more turns. Filter to look closely at a few.
    if not settings.filters:
        settings = settings._replace(effort=QUICK)
    return (race(case, settings) for case in points() if settings.selects(case.name))
