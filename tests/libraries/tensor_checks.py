"""Train through a back end with tensors, and compare with the oracle."""

import torch

import portakern as pk
from tests.support import cases, oracle
from tests.support.accuracy import assert_rows_close, tolerance
from tests.support.cases import Shape
from tests.support.checks import assert_gradients
from tests.support.spies import spy_on
from tests.support.targets import from_torch, to_torch

SHAPE = Shape((1,), 2, 1, 9, 20)
OPTIONS = {"causal": True, "key_range": ([[3]], None), "sinks": [0.5, 1.0]}


def check_torch(rng, backend, kind=None, device="cpu"):
    dout, *inputs = cases.backward_inputs(rng, SHAPE)
    leaves = [to_torch(x).to(device).requires_grad_() for x in inputs]
    with spy_on(backend) as calls:
        pk.attention(*leaves, **OPTIONS).backward(to_torch(dout).to(device))
        out = torch.empty_like(leaves[0])
        with torch.no_grad():
            assert pk.attention(*leaves, **OPTIONS, out=out) is out
    assert len(calls) == 3
    expected, _ = oracle.attention(*inputs, **OPTIONS)
    assert_rows_close(from_torch(out.cpu()), expected, tolerance(kind, "float32"))
    results = [from_torch(x.grad.cpu()) for x in leaves]
    assert_gradients(kind, results, dout, *inputs, **OPTIONS)
