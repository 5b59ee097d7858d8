"""The CPU that kernels are compiled for, and the shape of its vector registers."""

import ctypes
import os
from typing import NamedTuple

import llvmlite.binding as llvm

from portakern._contract.backend import DeclinedError


class Registers(NamedTuple):
    name: str
    size: int  # in bytes
    available: int


REGISTERS = {
    "sse": Registers("sse", 16, 16),
    "neon": Registers("neon", 16, 32),
    "avx2": Registers("avx2", 32, 16),
    "avx512": Registers("avx512", 64, 32),
}
_BFLOAT16_SETTINGS = ["on", "off", "emulated"]
_AT_HWCAP2, _HWCAP2_BF16 = 26, 1 << 14


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    registers: Registers
    pair_product: str | None  # what multiplies bfloat16, if it is not widened first

    @property
    def is_arm(self) -> bool:
        return _is_arm(self.triple)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or "+f16c" in self.features.split(",")

    @property
    def has_bfloat16(self) -> bool:
        return ("+bf16" if self.is_arm else "+avx512bf16") in self.features.split(",")

    @property
    def panel_vectors(self) -> int:
        """How many vectors wide a register tile of full height can be."""
        return self.registers.available // 8

    def lanes(self, acc_dtype: str) -> int:
        return self.registers.size // (8 if acc_dtype == "float64" else 4)

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=self.features, opt=3, jit=True
        )


def detect() -> Target:
    """Describe this CPU, or the one that Numba's own variables name."""
    triple = llvm.get_process_triple()
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if cpu.lower() == "generic" else _host_features(triple)
    # LLVM splits or widens vectors as needed, so any choice runs anywhere.
    name = os.environ.get("PORTAKERN_VECTORS") or _widest(triple, features.split(","))
    if name not in REGISTERS:
        raise DeclinedError(
            f"PORTAKERN_VECTORS must be one of {list(REGISTERS)}, got {name!r}"
        )
    target = Target(triple, cpu, features, REGISTERS[name], None)
    return target._replace(pair_product=_pair_product(target))


def _pair_product(target: Target) -> str | None:
    # Only AMD has SSE4a. Intel's vdpbf16ps is slower than its FMAs, and Arm's bfmmla
    # has not been timed.
    default = "on" if "+sse4a" in target.features.split(",") else "off"
    setting = os.environ.get("PORTAKERN_BFLOAT16") or default
    if setting not in _BFLOAT16_SETTINGS:
        raise DeclinedError(
            f"PORTAKERN_BFLOAT16 must be one of {_BFLOAT16_SETTINGS}, got {setting!r}"
        )
    if setting == "emulated":
        return setting
    registers, instruction = (
        ("neon", "bfmmla") if target.is_arm else ("avx512", "vdpbf16ps")
    )
    is_available = target.has_bfloat16 and target.registers.name == registers
    return instruction if setting == "on" and is_available else None


def _host_features(triple: str) -> str:
    try:
        features = str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list them on every system.
        features = ""
    # Nor does it list Arm's bfloat16.
    on_arm_linux = _is_arm(triple) and "linux" in triple
    if on_arm_linux and ctypes.CDLL(None).getauxval(_AT_HWCAP2) & _HWCAP2_BF16:
        return f"{features},+bf16".lstrip(",")
    return features


def _is_arm(triple: str) -> bool:
    return triple.startswith(("aarch64", "arm64"))


def _widest(triple: str, features: list[str]) -> str:
    if _is_arm(triple):
        return "neon"
    if "+avx512bw" in features:
        return "avx512"
    return "avx2" if "+avx" in features else "sse"


TARGET = detect()
