"""Build RoPE's tables, also from a model's config."""
