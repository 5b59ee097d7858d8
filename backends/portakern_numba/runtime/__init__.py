"""Compile, cache and load kernels, and run them on threads."""
