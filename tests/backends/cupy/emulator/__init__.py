"""Runs the shipped CUDA source on the CPU, under the real launch code.

It models threads, barriers, shuffles, cp.async, ldmatrix, mma and the banks of shared
memory. It does not model speed, streams, races between blocks, tensor-core rounding or
the flushing of denormals.
"""

from tests.backends.cupy.emulator.build import ORDERS, KernelFaultError
from tests.backends.cupy.emulator.machine import FEW_PROCESSORS, GPUS, emulate

__all__ = ["FEW_PROCESSORS", "GPUS", "ORDERS", "KernelFaultError", "emulate"]
