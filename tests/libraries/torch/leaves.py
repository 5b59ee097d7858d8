"""Make tensors to differentiate by, and take their gradients."""

import torch

from tests.support import differentiable
from tests.support.targets import to_torch


def tensors(arrays, grad=False):
    return [to_torch(x).requires_grad_(grad) for x in arrays]


def example(name, rng, **options):
    function, arrays = differentiable.example(name, rng, to_torch, **options)
    return function, tensors(arrays, grad=True)


def results_and_gradients(function, inputs):
    results = function(*inputs)
    loss = sum(x.sin().sum() for x in results)
    return results, torch.autograd.grad(loss, inputs)
