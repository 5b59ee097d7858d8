"""portakern's CPU back end: Numba kernels in explicit vector code, on all cores.

`launch` plans a call's tasks and `runtime` runs them. The arithmetic is in `kernels`,
written in the small vector language of `simd`.
"""

from portakern._contract import get_num_threads
from portakern_numba.launch.attention import (
    attention,
    prepare_attention,
    sparse_attention,
)
from portakern_numba.launch.backward import attention_backward
from portakern_numba.launch.exchange import prepare_exchange
from portakern_numba.launch.indexer import lightning_indexer
from portakern_numba.launch.rope import prepare_rope, rope
from portakern_numba.runtime.loading import require_numba
from portakern_numba.target import TARGET

__all__ = [
    "attention",
    "attention_backward",
    "describe",
    "lightning_indexer",
    "prepare_attention",
    "prepare_exchange",
    "prepare_rope",
    "rope",
    "sparse_attention",
]


def describe() -> str:
    require_numba()
    return f"{TARGET.cpu}, {TARGET.registers.name} vectors, {get_num_threads()} threads"
