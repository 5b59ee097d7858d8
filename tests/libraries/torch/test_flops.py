"""``FlopCounterMode`` counts our operator as it does PyTorch's attention."""

import pytest
import torch
from torch.utils import flop_counter
from torch.utils.flop_counter import FlopCounterMode

import portakern as pk
from portakern.integrations.torch import scaled_dot_product_attention

SHAPES = (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 6)


def counted(function):
    with FlopCounterMode(display=False) as counter:
        function(*(torch.ones(shape, requires_grad=True) for shape in SHAPES))
    return counter.get_total_flops()


@pytest.mark.parametrize(
    "attend",
    [pk.attention, lambda *x: scaled_dot_product_attention(*x, enable_gqa=True)],
)
def test_attention_follows_pytorchs_formulas(attend):
    forward = flop_counter.sdpa_flop_count(*SHAPES)
    backward = flop_counter.sdpa_backward_flop_count((2, 4, 5, 6), *SHAPES)
    assert counted(attend) == forward
    assert counted(lambda *x: attend(*x).sum().backward()) == forward + backward


def test_the_other_operations_count_their_products():
    rows, lists, table = (
        2 * 4 * 5,
        torch.zeros(5, 2, dtype=torch.int32),
        torch.ones(5, 4),
    )
    assert (
        counted(lambda *x: pk.sparse_attention(*x, lists, block_size=(1, 3)))
        == rows * 6 * 28
    )
    assert counted(lambda q, k, _: pk.attention_weights(q, k)) == rows * 7 * 16
    assert (
        counted(lambda q, k, _: pk.lightning_indexer(q, k, q[..., 0], 2))
        == rows * 7 * 16
    )
    assert counted(lambda q, *_: pk.rope(q, table, table)) == 0


def test_a_counter_that_is_older_than_the_operator(monkeypatch):
    pk.attention(*(torch.ones(shape) for shape in SHAPES))
    monkeypatch.delitem(flop_counter.flop_registry, torch.ops.portakern.run)
    assert counted(pk.attention) == flop_counter.sdpa_flop_count(*SHAPES)
