"""The jobs: each kernel's one argument, field for field as in ``kernels``.

Nothing checks these at launch. The tests compare every offset with NVRTC's.
"""

from ctypes import Structure, c_double, c_int32, c_int64, c_void_p
from typing import Any


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Tensor(Structure):
    _fields_ = _fields(
        (c_void_p, "data"),
        (c_int64, "batch_stride head_stride seq_stride dim_stride"),
        (c_int32, "dtype vectors"),
    )


_DTYPES = "float16 bfloat16 float32 float64 bool int32 int64 int8 float8_e4m3fn"
DTYPE_CODES = {name: code for code, name in enumerate(_DTYPES.split())}
ABSENT = Tensor()


class Shape(Structure):
    _fields_ = _fields(
        (c_int32, "kv_heads group q_len kv_len head_dim value_dim batch")
    )


class KeyRange(Structure):
    _fields_ = _fields(
        (Tensor, "q_offsets starts stops"),
        (c_int32, "band_start band_stop start stop"),  # From here on it is a Band.
        (c_int64, "first_key reach_start reach_stop diagonal"),
    )


class Alibi(Structure):
    _fields_ = _fields((Tensor, "slopes"), (c_int32, "last_query"))


class Dropout(Structure):
    _fields_ = _fields(
        (Tensor, "batch_rows seeds"),
        (c_int64, "seed first_head first_query first_key"),
        (c_double, "factor"),
        (c_int32, "threshold"),
    )


class Scoring(Structure):
    _fields_ = _fields(
        (Tensor, "mask"),
        (KeyRange, "keys"),
        (c_double, "scale softcap"),
        (Tensor, "bias"),
        (Alibi, "alibi"),
        (Dropout, "dropout"),
        (Tensor, "mask_cells"),
    )


class MaskCellsJob(Structure):
    _fields_ = _fields(
        (Tensor, "mask cells"),
        (c_int64, "warps"),
        (c_int32, "kv_heads group queries keys"),
    )


class Scale(Structure):
    _fields_ = _fields((Tensor, "array"), (c_double, "number"))


class Cache(Structure):
    _fields_ = _fields(
        (Tensor, "table"), (Scale, "k_scale v_scale"), (c_int32, "pages page_size")
    )


class ForwardJob(Structure):
    _fields_ = _fields(
        (Tensor, "q k v out lse sinks"),
        (Shape, "shape"),
        (c_int32, "row_tiles slices splits"),
    )


class AttentionJob(Structure):
    _fields_ = _fields(
        (ForwardJob, "forward"),
        (Scoring, "scoring"),
        (Cache, "cache"),
        (Tensor, "plans"),
        (c_int32, "batch plan_blocks"),
    )


class PackingJob(Structure):
    _fields_ = _fields(
        (Tensor, "plans"),
        (KeyRange, "keys"),
        (c_int32, "q_len group tile_rows most_splits"),
    )


class Lists(Structure):
    _fields_ = _fields(
        (Tensor, "indices"), (c_int32, "slots q_block k_block key_blocks")
    )


class SparseJob(Structure):
    _fields_ = _fields(
        (ForwardJob, "forward"),
        (Scoring, "scoring"),
        (Cache, "cache"),
        (Lists, "lists"),
    )


class Teams(Structure):
    _fields_ = _fields((c_int64, "count"), (c_int32, "lanes"))


class NeighborJob(Structure):
    _fields_ = _fields(
        (Tensor, "q k v out lse sinks"),
        (Shape, "shape"),
        (Scoring, "scoring"),
        (Lists, "lists"),
        (Teams, "teams"),
    )


class MergeJob(Structure):
    _fields_ = _fields(
        (Tensor, "parts softmaxes out lse sinks plans"),
        (c_int64, "warps"),
        (c_int32, "heads q_len value_dim splits"),
    )


class Refinement(Structure):
    _fields_ = _fields((Tensor, "shifts flags"))


class DeltaJob(Structure):
    _fields_ = _fields(
        (Tensor, "out dout lse dlse row_stats"),
        (Refinement, "refinement"),
        (KeyRange, "keys"),
        (c_int64, "rows"),
        (c_int32, "heads q_len value_dim"),
    )


class SpanJob(Structure):
    _fields_ = _fields(
        (Tensor, "spans"), (KeyRange, "keys"), (c_int32, "q_len key_tiles tile_keys")
    )


class BackwardInputs(Structure):
    _fields_ = _fields(
        (Tensor, "q k v dout row_stats"),
        (Refinement, "refinement"),
        (Scoring, "scoring"),
        (Shape, "shape"),
    )


class BackwardJob(Structure):
    _fields_ = _fields(
        (BackwardInputs, "inputs"),
        (Tensor, "lse spans dq dk dv"),
        (c_int32, "row_tiles slices splits"),
    )


class TileGrid(Structure):
    _fields_ = _fields((c_int32, "batch head query_tile key_tile"))


class BiasGradientJob(Structure):
    _fields_ = _fields(
        (BackwardInputs, "inputs"),
        (Tensor, "dbias"),
        (TileGrid, "owned summed"),
        (c_int64, "terms"),
        (c_int32, "queries keys tiles splits"),
    )


class SumJob(Structure):
    _fields_ = _fields(
        (Tensor, "parts out"),
        (c_int64, "threads"),
        (c_int32, "heads tokens dim splits"),
    )


class SortJob(Structure):
    _fields_ = _fields(
        (Lists, "lists"),
        (KeyRange, "keys"),
        (Tensor, "source target counts"),
        (c_int32, "heads entries segments shift bins"),
    )


class Listings(Structure):
    _fields_ = _fields(
        (Tensor, "sorted starts dk_pieces dv_pieces"), (c_int32, "piece_length pieces")
    )


class StartsJob(Structure):
    _fields_ = _fields(
        (Listings, "listings"),
        (c_int64, "threads"),
        (c_int32, "heads entries key_blocks"),
    )


class SparseBackwardJob(Structure):
    _fields_ = _fields(
        (BackwardJob, "backward"),
        (Lists, "lists"),
        (Listings, "listings"),
        (Tensor, "dlogits"),
    )


class NeighborBackwardJob(Structure):
    _fields_ = _fields((SparseBackwardJob, "sparse"), (Teams, "teams"))


class PiecesJob(Structure):
    _fields_ = _fields(
        (Listings, "listings"),
        (Tensor, "dk dv"),
        (Shape, "shape"),
        (c_int64, "threads"),
        (c_int32, "k_block key_blocks"),
    )


class PairGrid(Structure):
    _fields_ = _fields((c_int64, "batch"), (c_int32, "head query slot"))


class SlotSumJob(Structure):
    _fields_ = _fields(
        (Tensor, "dlogits dbias"),
        (PairGrid, "owned summed"),
        (c_int64, "threads terms"),
        (c_int32, "splits"),
    )


class RopeOperand(Structure):
    _fields_ = _fields(
        (Tensor, "x out weight"),
        (c_int64, "warps"),
        (c_int32, "token_warps heads"),
        (c_int64, "tokens"),
        (c_int32, "lanes"),
    )


class RopeJob(Structure):
    _fields_ = _fields(
        (RopeOperand, "first second"),
        (Tensor, "cos sin positions offsets"),
        (c_int64, "offset table_rows"),
        (c_double, "eps"),
        (c_int32, "seq dim pairs inverse"),
    )


class IndexerChunk(Structure):
    _fields_ = _fields(
        (Tensor, "scores"),
        (KeyRange, "keys"),
        (c_int64, "first_pair"),
        (c_int32, "kv_heads first_query queries first_key"),
    )


class ScoreJob(Structure):
    _fields_ = _fields(
        (IndexerChunk, "chunk"),
        (Tensor, "q k weights"),
        (Cache, "cache"),
        (c_int32, "group head_dim key_stop key_tiles runs run_length"),
    )


class TopKJob(Structure):
    _fields_ = _fields(
        (IndexerChunk, "chunk"), (Tensor, "indices best_scores"), (c_int32, "top_k")
    )
