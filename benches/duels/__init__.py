"""Whole workloads, each beside a yardstick that does the same work.

Only portakern's public API may be used here, so that earlier releases can run them.
To add one, write a function that builds its `Sides`, and list it in a `DUELS`.
"""

from benches.duels import (
    alibi,
    array_options,
    blocks,
    caches,
    documents,
    dropout,
    growing_cache,
    jax_jit,
    merge,
    neighbors,
    packed,
    pair_bias,
    product,
)

GENERAL = [
    *product.DUELS,
    *(*pair_bias.DUELS, *dropout.DUELS, *alibi.DUELS, *documents.DUELS),
    *(*array_options.DUELS, *growing_cache.DUELS, *jax_jit.DUELS),
]
SERVING = [*caches.DUELS, *packed.DUELS, *merge.DUELS]
PATTERNS = [*neighbors.DUELS, *blocks.DUELS]
BY_NAME = {duel.name: duel for duel in (*GENERAL, *SERVING, *PATTERNS)}
