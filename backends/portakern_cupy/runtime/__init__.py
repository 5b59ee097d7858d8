"""Compile and load kernels, and start them through CuPy."""
