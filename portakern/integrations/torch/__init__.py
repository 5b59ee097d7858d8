"""Switch existing PyTorch code to portakern's attention."""

from portakern.integrations.torch._patch import patch
from portakern.integrations.torch._sdpa import scaled_dot_product_attention

__all__ = ["patch", "scaled_dot_product_attention"]
