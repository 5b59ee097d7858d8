"""portakern's CPU back end: Numba kernels in explicit vector code, on all cores.

The modules here plan a call's tasks and launch them. The arithmetic is in
`kernels`, written in the small vector language of `simd`.
"""

from portakern._contract import get_num_threads
from portakern_numba.attention import attention, prepare_attention, sparse_attention
from portakern_numba.backward import attention_backward
from portakern_numba.exchange import prepare_exchange
from portakern_numba.indexer import lightning_indexer
from portakern_numba.loading import require_numba
from portakern_numba.rope import prepare_rope, rope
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
