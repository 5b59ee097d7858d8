"""Every operation as a Dask graph whose tasks run the kernels on NumPy chunks.

The functions take the contract's call records, with two differences: there may be
several batch axes, and small arguments may be NumPy arrays.
"""

from portakern._libraries.dask.attention import attention
from portakern._libraries.dask.backward import attention_backward
from portakern._libraries.dask.indexer import lightning_indexer
from portakern._libraries.dask.merge import merge_attention
from portakern._libraries.dask.rope import rope
from portakern._libraries.dask.sparse import sparse_attention

__all__ = [
    "attention",
    "attention_backward",
    "lightning_indexer",
    "merge_attention",
    "rope",
    "sparse_attention",
]
