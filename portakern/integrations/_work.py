"""The measure of a call's size, by which the drop-ins take it or hand it over."""

from typing import Any

_READING = (
    7  # Fetching a key from memory takes as long as scoring it for so many queries.
)


def count_scores(heads: Any, q_len: Any, kv_len: Any) -> Any:
    return heads * (q_len + _READING) * kv_len
