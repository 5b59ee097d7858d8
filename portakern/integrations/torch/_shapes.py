"""PyTorch's rules for the shapes of attention's arguments."""

from collections.abc import Sequence

from torch import Tensor

from portakern._arguments.frame import broadcasts


def aligned(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None] | None:
    """Broadcast the arguments to what `attention` takes, or return None."""
    ranks = q.ndim, k.ndim, v.ndim
    if min(ranks) < (3 if grouped else 2) or 0 in (q.numel(), k.numel(), v.numel()):
        return None
    rank = max(ranks)
    q, k, v = _of_rank(q, rank), _of_rank(k, rank), _of_rank(v, rank)
    (*rows, q_len, dim), (*key_rows, kv_len, key_dim) = q.shape, k.shape
    *value_rows, value_len, _ = v.shape
    if dim != key_dim or kv_len != value_len:
        return None
    if grouped:
        if rows[-1] % key_rows[-1] or rows[-1] % value_rows[-1]:
            return None
        key_rows[-1] = value_rows[-1] = 1
    if (scored := _broadcast(rows, key_rows)) is None:
        return None
    if mask is not None:
        if mask.ndim > max(ranks[:2]):
            return None
        mask = _of_rank(mask, rank)
        if not broadcasts(mask.shape, (*scored, q_len, kv_len)):
            return None  # It is added to the scores in place, so it cannot grow them.
    full = _broadcast(scored, value_rows)
    kv_heads = _broadcast(k.shape[-3:-2], v.shape[-3:-2])
    if full is None or kv_heads is None:
        return None
    shared = [*full[:-1], *kv_heads]  # One head of keys is a group, and is read once.
    return _expanded(q, full), _expanded(k, shared), _expanded(v, shared), mask


def is_fused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool
) -> bool:
    """Say whether PyTorch's fused CPU kernel would take a call without dropout."""
    if not (q.ndim == k.ndim == 4 and k.shape == v.shape and q.shape[0] == k.shape[0]):
        return False
    if mask is not None and (mask.ndim == 3 or mask.requires_grad):
        return False
    has_heads = grouped or q.shape[1] == k.shape[1]
    return has_heads and q.stride(3) == k.stride(3) == v.stride(3) == 1


def _of_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank else x[(None,) * (rank - x.ndim)]


def _broadcast(first: Sequence[int], second: Sequence[int]) -> list[int] | None:
    if first == second:
        return [*first]
    pairs = [*zip(first, second, strict=True)]
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        return None
    return [b if a == 1 else a for a, b in pairs]


def _expanded(x: Tensor, rows: list[int]) -> Tensor:
    return x if [*x.shape[:-2]] == rows else x.expand(*rows, -1, -1)
