"""What a program may overwrite between the forward and the backward pass."""

import torch

import portakern as pk


def gradients_both_ways(function, *shapes):
    """Differentiate a function that works in place, and one that does not."""
    for in_place in (False, True):
        torch.manual_seed(0)
        leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
        yield torch.autograd.grad(function(in_place, *leaves).square().sum(), leaves)


def test_the_result_of_a_call_with_a_learnt_mask():
    def residual(in_place, q, mask):
        out = pk.attention(q, q, q, mask=mask, backend="numba")
        return out.add_(q) if in_place else out + q

    torch.testing.assert_close(*gradients_both_ways(residual, (1, 2, 5, 8), (5, 5)))


def test_a_part_of_a_running_merge():
    def accumulate(in_place, first, second, lses):
        total = first.clone()
        merged, _ = pk.merge_attention([total, second], [*lses])
        return total.copy_(merged) if in_place else merged

    shapes = (2, 5, 8), (2, 5, 8), (2, 2, 5)
    torch.testing.assert_close(*gradients_both_ways(accumulate, *shapes))


def test_the_results_of_sparse_attention():
    def residual(in_place, q):
        indices = pk.neighborhood_indices(5, 3)
        out, lse = pk.sparse_attention(q, q, q, indices, return_lse=True)
        out, lse = (out.add_(q), lse.mul_(2)) if in_place else (out + q, lse * 2)
        return out * lse[..., None]

    torch.testing.assert_close(*gradients_both_ways(residual, (1, 2, 5, 8)))
