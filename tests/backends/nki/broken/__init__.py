"""Kernel bodies that each break one of the model's rules."""
