"""The cases for a CPU with bfloat16 instructions, where OpenVINO is a peer too."""

from collections.abc import Iterator
from dataclasses import replace

from benches.harness.race import race
from benches.harness.section import Row, Settings
from benches.sections import targets

TARGET = 1.05
_PRODUCTS = {
    "encoder": "encoder",
    "video": "video",
    "short batch": "short batch",
    "backward, causal": "backward, causal",
    "backward": "backward",
    "indexer, float16, top 2048": "indexer, top 2048",
    "sparse attention, 2048 keys": "sparse attention, 2048 keys",
}


def run(settings: Settings) -> Iterator[Row]:
    for case in targets.CASES:
        if case.name in _PRODUCTS:
            work = replace(case.work, dtype="bfloat16")
            case = case._replace(name=_PRODUCTS[case.name], work=work, target=TARGET)
        if case.work.dtype == "bfloat16" and settings.selects(case.name):
            yield race(case, settings)
