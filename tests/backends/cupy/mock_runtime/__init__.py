"""Runs the real CuPy with no GPU, over host memory, and sends kernels to the emulator.

It replaces the functions through which CuPy reaches CUDA, so it must be installed
before CuPy is imported, and holds for the whole process. CuPy's own kernels are counted
but not run. It imports nothing of portakern, and so serves any release.
"""
