"""PyTorch: the adapter, the custom operator, and views of tensors."""
