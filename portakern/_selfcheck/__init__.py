"""``python -m portakern check``."""
