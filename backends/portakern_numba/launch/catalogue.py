"""List the kernels that an operation may load, so that they can be compiled ahead."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

from portakern._contract.dtypes import EIGHT_BITS, FLOATS
from portakern_numba.runtime.loading import EXCHANGE, SHARING, Key, key_of
from portakern_numba.target import TARGET

_Builds = tuple[bool, ...]
_BOTH, _EXTRAS = (True, False), (True,)


def _acc_dtype(dtype: str) -> str:
    return FLOATS[dtype].acc_dtype if dtype in FLOATS else "float32"


def _tiled(name: str, dtype: str, builds: _Builds) -> Iterator[Key]:
    """Even where bfloat16 is multiplied in pairs, some calls widen it."""
    for extras in builds:
        yield key_of(name, _acc_dtype(dtype), None, extras)
        if dtype == "bfloat16" and TARGET.pair_product:
            yield key_of(name, _acc_dtype(dtype), dtype, extras)


def _as_stored(name: str, dtype: str) -> Iterator[Key]:
    if dtype in FLOATS:
        yield key_of(name, _acc_dtype(dtype), dtype)


def _attention(dtype: str, builds: _Builds = _BOTH) -> Iterator[Key]:
    builds = _EXTRAS if dtype in EIGHT_BITS else builds
    yield from _tiled("attention.attend", dtype, builds)
    for extras in builds:
        for stored in (None, dtype):
            yield key_of("decode.attend", _acc_dtype(dtype), stored, extras)
    yield key_of("merge.merge", _acc_dtype(dtype))


def _backward(dtype: str, builds: _Builds = _BOTH) -> Iterator[Key]:
    if dtype in FLOATS:
        yield from _tiled("backward.differentiate", dtype, builds)
        yield from _attention(dtype, builds)  # for the rest of a coarse lse


def _sparse(dtype: str) -> Iterator[Key]:
    yield from _attention(dtype, _EXTRAS)
    yield key_of("neighbors.attend", _acc_dtype(dtype), None, True)


def _sparse_backward(dtype: str) -> Iterator[Key]:
    if dtype in FLOATS:
        yield from _backward(dtype, _EXTRAS)
        yield from _sparse(dtype)
        yield key_of("neighbors_backward.differentiate", _acc_dtype(dtype), None, True)


def _indexer(dtype: str) -> Iterator[Key]:
    yield from _tiled("indexer.score", dtype, _EXTRAS if dtype in EIGHT_BITS else _BOTH)
    for is_paged in _BOTH:
        yield key_of("selection.select", _acc_dtype(dtype), None, is_paged)


# The slowest to compile come first, so that the cores finish together.
CATALOGUE: dict[str, Callable[[str], Iterator[Key]]] = {
    "attention_backward": _backward,
    "sparse_attention_backward": _sparse_backward,
    "attention": _attention,
    "sparse_attention": _sparse,
    "lightning_indexer": _indexer,
    "rope": partial(_as_stored, "rope.rotate"),
    "qk_norm_rope": partial(_as_stored, "rope.rotate"),
    "merge_attention": partial(_as_stored, "merge_parts.merge"),
}


def list_kernels(operations: Collection[str], dtypes: Collection[str]) -> list[Key]:
    """An 8-bit dtype is that of a cache, beside queries that sum in float32."""
    listers = [lister for name, lister in CATALOGUE.items() if name in operations]
    keys = [key for lister in listers for dtype in dtypes for key in lister(dtype)]
    return [*dict.fromkeys(keys), EXCHANGE, SHARING]
