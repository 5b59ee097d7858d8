"""How many of the indexer's keys the float32 formula selects too, at full size."""

from collections.abc import Iterator

from benches.harness.checking import INDEX_AGREEMENT, index_agreement
from benches.harness.section import Row, Settings
from benches.peers.indexer import reference
from benches.sections.memory import LARGE_INDEXER

NAME = "indexer, float16, top 2048"


def run(settings: Settings) -> Iterator[Row]:
    if not settings.selects(NAME):
        return
    inputs = LARGE_INDEXER.make_inputs()
    indices = LARGE_INDEXER.bind(inputs, settings.backend)()
    (expected,) = reference(LARGE_INDEXER, inputs)
    yield {
        "name": NAME,
        "shape": str(LARGE_INDEXER),
        "same_keys": index_agreement(indices, expected),
        "same_places": float((indices == expected).mean()),
        "target": INDEX_AGREEMENT,
    }
