"""The cases that have a speed target."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benches.harness.race import Case, race
from benches.harness.section import Row, Settings
from benches.harness.workload import Workload

_attention = partial(Workload, "attention")
_backward = partial(Workload, "attention_backward")
_DECODE = _attention(1, 32, 8, 1, 8192, 128)

CASES = [
    Case("encoder", _attention(1, 8, 8, 1024, 1024, 64), 1.05),
    Case("video", _attention(1, 12, 12, 858, 2574, 128), 1.05),
    Case("short batch", _attention(128, 8, 8, 50, 50, 32), 1.1),
    Case("causal", _attention(1, 16, 4, 2048, 2048, 128, causal=True), 1.25),
    Case(
        "causal, bfloat16",
        _attention(1, 16, 4, 1024, 1024, 128, "bfloat16", causal=True),
        1.4,
    ),
    Case("window (255, 0)", _attention(1, 8, 8, 4096, 4096, 64, window=255), 5),
    Case("decode", _DECODE, 2, "read", share_target=0.9, share_suffices=True),
    Case("decode, bfloat16", replace(_DECODE, dtype="bfloat16"), 1.8, "read"),
    Case("tiny decode", _attention(1, 9, 3, 1, 128, 64), 1.2, "read"),
    Case("RoPE", Workload("rope", 1, 16, 16, 2048, 2048, 128), 1.5, "copy"),
    Case(
        "RoPE, interleaved bfloat16",
        Workload("rope", 1, 12, 12, 4290, 4290, 128, "bfloat16", interleaved=True),
        5,
        "copy",
        share_target=0.7,
    ),
    Case(
        "QK-norm + RoPE, bfloat16",
        Workload("qk_norm_rope", 1, 32, 8, 2048, 2048, 128, "bfloat16"),
        15,
        "copy",
    ),
    Case("backward, causal", _backward(2, 16, 4, 512, 512, 128, causal=True), 1.6),
    Case("backward", _backward(1, 4, 4, 2048, 2048, 64), 1.15),
    Case(
        "indexer, float16, top 2048",
        Workload("lightning_indexer", 1, 64, 1, 256, 8192, 128, "float16", top_k=2048),
        1.5,
    ),
    Case(
        "sparse attention, 2048 keys",
        Workload("sparse_attention", 1, 16, 1, 256, 8192, 128, top_k=2048),
        3,
    ),
]


def run(settings: Settings) -> Iterator[Row]:
    return (race(case, settings) for case in CASES if settings.selects(case.name))
