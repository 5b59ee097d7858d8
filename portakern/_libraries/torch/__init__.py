"""PyTorch: the adapter, the custom operator, and views of tensors."""

import torch

from portakern._libraries.versions import require_supported

require_supported(torch)
