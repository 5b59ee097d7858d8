"""Send a sparse call to the dense kernels, or to those that take a patch at a time.

Tiles pay where many rows share a list. Patches pay where neighbouring queries list
the same keys, and only they take a bias for each slot.
"""

from functools import cache, partial

from portakern._contract.backend import Run
from portakern._contract.calls import AttentionCall, ListingCall, Results
from portakern._contract.lists import blocks_of
from portakern_numba.launch.attention import prepare_attention
from portakern_numba.launch.neighbors import prepare_neighbors
from portakern_numba.launch.planning import any_coarse

_ROWS_FOR_TILES = 8
_PAIRS_FOR_TILES = 1024  # of a list, or starting it costs more than a tile saves
_QUERIES_TO_SHARE = 16
_SHORT_LIST, _LONGEST_SHARED_LIST = 256, 1024  # pairs


def backward_takes_patches(call: ListingCall) -> bool:
    rows, keys = _list_size(call)
    is_small = rows < _ROWS_FOR_TILES or rows * keys < _PAIRS_FOR_TILES
    return call.scoring.bias is not None or is_small


def _forward_takes_patches(call: AttentionCall) -> bool:
    """On long lists patches take half the decoding kernel's time if neighbours share
    keys, and half as much again if they do not. Only shapes may decide, or a row's bits
    would depend on other rows' indices: we expect sharing among a grid's own tokens.
    """
    (rows, keys), q_len = _list_size(call), call.q.shape[2]
    is_grid = rows <= 2 and q_len >= call.kv.kv_len
    pays = rows * keys <= (_LONGEST_SHARED_LIST if is_grid else _SHORT_LIST)
    return call.scoring.bias is not None or (pays and q_len >= _QUERIES_TO_SHARE)


def _list_size(call: ListingCall) -> tuple[int, int]:
    queries, keys, _ = blocks_of(call)
    return call.q.shape[1] // call.kv.kv_heads * queries, call.indices.shape[3] * keys


def prepare_sparse(form: AttentionCall, may_decode: bool = True) -> Run:
    """Without `may_decode`, logits are rounded as the backward pass rounds them."""
    # Sizes of blocks are not in a form, and few programs need both kinds of kernel.
    in_tiles = cache(partial(prepare_attention, form, may_decode))
    in_patches = cache(partial(prepare_neighbors, form))
    takes_patches = _forward_takes_patches if may_decode else backward_takes_patches

    def run(call: AttentionCall) -> Results:
        if takes_patches(call):
            return in_patches()(call)
        results = in_tiles()(call)
        if form.return_rest and backward_takes_patches(call) and any_coarse(results[1]):
            return in_patches()(call)
        return results

    return run
