"""What an 8-bit cache does to SmolLM2's predictions of English prose.

The text is the language reference that Python ships for ``help()``, so the figures vary
a little with Python's version. Every key and value goes through the cache of
examples/serve.py before a query sees it, as in decoding.
"""

import argparse
import platform
from collections.abc import Sequence
from pydoc_data.topics import topics

import numpy as np

from examples.paged_cache import Allocator, PagedCache, Request
from examples.smollm import Array, Model, download, load_tokenizer

TOPICS = "execmodel", "assignment", "comparisons", "attribute-access"
DTYPES = "float32", "int8", "float8_e4m3fn"


def log_probabilities(model: Model, tokens: list[int], dtype: str) -> Array:
    """Predict each token but the first from those before it."""
    request = Request(tokens[:-1], max_tokens=1)
    Allocator(request.pages_needed).reserve(request)
    (hidden,) = PagedCache(model, request.pages_needed, dtype).forward([request])
    logits = model.logits(hidden)
    logits -= logits.max(-1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    return logits


def compare(model: Model, passages: Sequence[list[int]]) -> dict[str, Array]:
    """Return each dtype's mean loss, divergence from float32, and agreement with it."""
    measures: dict[str, list[Array]] = {dtype: [] for dtype in DTYPES}
    for tokens in passages:
        exact = log_probabilities(model, tokens, "float32")
        for dtype, found in measures.items():
            ours = (
                exact if dtype == "float32" else log_probabilities(model, tokens, dtype)
            )
            loss = -ours[np.arange(len(ours)), tokens[1:]]
            divergence = np.vecdot(np.exp(exact), exact - ours)
            agrees = ours.argmax(-1) == exact.argmax(-1)
            found.append(np.stack([loss, divergence, agrees]))
    return {dtype: np.hstack(found).mean(-1) for dtype, found in measures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    folder = download()
    tokenizer = load_tokenizer(folder)
    passages = [tokenizer.encode(topics[name]).ids[:1025] for name in TOPICS]
    predicted = sum(len(tokens) - 1 for tokens in passages)
    print(f"{predicted} tokens of Python {platform.python_version()}'s reference")
    print(f"{'cache':15}{'perplexity':>12}{'KL, nats':>12}{'same best':>12}")
    for dtype, (loss, divergence, agrees) in compare(Model(folder), passages).items():
        print(f"{dtype:15}{np.exp(loss):12.3f}{divergence:12.5f}{agrees:12.1%}")


if __name__ == "__main__":
    main()
