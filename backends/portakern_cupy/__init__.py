"""The CuPy back end: CUDA kernels that NVRTC compiles on first use.

The CUDA source is in ``kernels``. `launch` chooses the tiles and fills in the structs
of `jobs`, and `runtime` talks to CuPy.
"""

from portakern_cupy.launch.attention import attention
from portakern_cupy.launch.backward import attention_backward
from portakern_cupy.launch.indexer import lightning_indexer
from portakern_cupy.launch.rope import rope
from portakern_cupy.launch.sparse import sparse_attention
from portakern_cupy.runtime.gpu import describe

__all__ = [
    "attention",
    "attention_backward",
    "describe",
    "lightning_indexer",
    "rope",
    "sparse_attention",
]
