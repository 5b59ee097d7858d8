"""Measure the lists of keys in a sparse call."""

from typing import NamedTuple, TypeGuard

from portakern._contract.calls import AttentionCall, BackwardCall, Call, ListingCall


class Blocks(NamedTuple):
    """Block sizes, cut to the lengths, so that no product with an index overflows."""

    queries: int  # that share a list
    keys: int  # that a slot stands for
    limit: int  # the least index that is past the keys


def is_sparse(call: Call) -> TypeGuard[ListingCall]:
    return isinstance(call, (AttentionCall, BackwardCall)) and call.indices is not None


def blocks_of(call: ListingCall) -> Blocks:
    q_len, kv_len = call.q.shape[-2], call.kv.kv_len
    queries = 1 if call.q_block is None else max(1, min(call.q_block, q_len))
    if call.k_block is None:
        return Blocks(queries, 1, kv_len)
    keys = max(1, min(call.k_block, kv_len))
    return Blocks(queries, keys, (kv_len + keys - 1) // keys)
