"""Fast transformer kernels for plain arrays."""

from portakern._dispatch import BackendError, FallbackWarning, available_backends
from portakern._ops.attention import attention
from portakern._ops.backward import attention_backward
from portakern._ops.indexer import lightning_indexer
from portakern._ops.merge import merge_attention
from portakern._ops.neighborhood import neighborhood_indices
from portakern._ops.packed import packed_key_range
from portakern._ops.quantize import quantize
from portakern._ops.rope import qk_norm_rope, rope
from portakern._ops.sparse import sparse_attention, sparse_attention_backward
from portakern._ops.weights import attention_weights
from portakern._tables.rope import (
    axial_rope_tables,
    rope_tables,
    rope_tables_from_config,
)
from portakern._threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "FallbackWarning",
    "__version__",
    "attention",
    "attention_backward",
    "attention_weights",
    "available_backends",
    "axial_rope_tables",
    "get_num_threads",
    "lightning_indexer",
    "merge_attention",
    "neighborhood_indices",
    "packed_key_range",
    "qk_norm_rope",
    "quantize",
    "rope",
    "rope_tables",
    "rope_tables_from_config",
    "set_num_threads",
    "sparse_attention",
    "sparse_attention_backward",
]
