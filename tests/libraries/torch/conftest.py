import warnings

import pytest
import torch


@pytest.fixture
def compiler():
    torch.compiler.reset()
    with warnings.catch_warnings():
        # Dynamo inspects the gradients of intermediate tensors, and cached functions.
        warnings.filterwarnings("ignore", module="torch._dynamo")
        # PyTorch warns about its own use of TorchScript as it loads these parts.
        warnings.filterwarnings("ignore", ".*torch.jit.script")
        yield
