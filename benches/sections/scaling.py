"""Show that time follows the visible query-key pairs, up to ten times the size."""

from collections.abc import Iterator
from dataclasses import replace

from benches.harness.section import Row, Settings
from benches.harness.timing import QUICK, take_turns
from benches.harness.workload import Workload

SCALES = (1, 2, 5, 10)

SERIES = {
    "dense": Workload("attention", 1, 2, 2, 2048, 2048, 64),
    "causal": Workload("attention", 1, 4, 1, 2048, 2048, 64, causal=True),
    "window": Workload("attention", 1, 8, 8, 4096, 4096, 64, window=255),
    "backward": Workload("attention_backward", 1, 2, 2, 2048, 2048, 64, causal=True),
    "indexer": Workload("lightning_indexer", 1, 32, 1, 32, 8192, 128, top_k=512),
    "sparse": Workload("sparse_attention", 1, 16, 1, 128, 8192, 128, top_k=2048),
}


def lengthen(work: Workload, scale: int) -> Workload:
    return replace(work, q_len=work.q_len * scale, kv_len=work.kv_len * scale)


def run(settings: Settings) -> Iterator[Row]:
    for name in filter(settings.selects, SERIES):
        works = {str(scale): lengthen(SERIES[name], scale) for scale in SCALES}
        calls = {
            scale: work.bind(work.make_inputs(), settings.backend)
            for scale, work in works.items()
        }
        calls["1"]()
        for scale, timing in take_turns(calls, QUICK).items():
            yield {
                "name": name,
                "scale": int(scale),
                "shape": str(works[scale]),
                "pairs": works[scale].pairs,
                "seconds": timing.median,
            }
