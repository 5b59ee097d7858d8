"""Switch existing JAX and Flax code to portakern's attention."""

from portakern.integrations.jax._dot_product import dot_product_attention
from portakern.integrations.jax._flax import flax_attention

__all__ = ["dot_product_attention", "flax_attention"]
