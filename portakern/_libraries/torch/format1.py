"""Read format 1, which spells each record as its class, a count and its fields."""

from collections.abc import Iterator, Mapping
from typing import Any

_RESULTS = "sinks return_lse unrounded seq_major out"
_FIELDS = {
    "KeyRange": "band_start band_stop start stop starts stops",
    "Scoring": "scale softcap mask keys",
    "RopeCall": "xs cos sin positions offset interleaved inverse weights eps "
    "seq_major out",
    "AttentionCall": f"q k v scoring {_RESULTS}",
    "BackwardCall": "q k v scoring result dout lse dlse unrounded seq_major",
    "IndexerCall": "q k weights keys top_k return_scores",
    "SparseCall": f"q k v indices scale {_RESULTS}",
}


def translate(
    words: Iterator[str], lists: Mapping[str, Iterator[Any]]
) -> tuple[str, dict[str, Any]]:
    """Return the name of today's record, and its fields."""
    old: dict[str, Any] = {}

    def read() -> Any:
        word = next(words)
        if word in lists:
            return next(lists[word])
        items = [read() for _ in range(int(next(words)))]
        if word != "tuple":
            old.update(zip(_FIELDS[word].split(), items, strict=True))
        return items if word == "tuple" else word

    record = read()
    if record == "RopeCall":
        old.update(zip(("q", "k"), old["xs"], strict=False))
        old.update(zip(("q_weight", "k_weight"), old["weights"] or (), strict=False))
    elif record != "SparseCall":
        old.update(q_offset=0, behind=-old["band_start"], ahead=old["band_stop"] - 1)
    return record.replace("Sparse", "Attention"), {"scale": 1.0} | old
