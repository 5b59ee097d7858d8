"""Find out whether NKI can run here, and say what to do if it cannot."""

import functools
import glob
import importlib
import os
import re
from importlib.metadata import PackageNotFoundError, version
from types import ModuleType

from portakern._contract.backend import DeclinedError

# Earlier releases parse a subset of Python instead of tracing all of it.
OLDEST = (0, 7)
INSTALL = (
    'pip install --upgrade "neuronx-cc==2.*" "nki>=0.7" '
    "--extra-index-url https://pip.repos.neuron.amazonaws.com"
)
_CORE_COUNT = "NEURON_LOGICAL_NC_CONFIG"


def require_nki() -> str:
    """Name the installed toolchain, or decline."""
    try:
        # The placeholder on PyPI may import as `nki`, but has neither of these.
        importlib.import_module("nki.isa")
        importlib.import_module("nki.language")
    except Exception as error:
        raise DeclinedError(_explain(error)) from error
    nki, compiler = _versions(importlib.import_module("nki"))
    if nki and _release(nki) < OLDEST:
        raise DeclinedError(f"NKI {nki} is too old; run: {INSTALL}")
    name = f"NKI {nki or '(unknown version)'}"
    if _simulated():
        return f"{name}, simulated on the CPU"
    if compiler is None or _release(compiler) < (2, 0):
        raise DeclinedError(_missing("neuronx-cc", placeholder=compiler is not None))
    return f"{name}, neuronx-cc {compiler}"


def describe() -> str:
    toolchain = require_nki()
    if _simulated():
        return toolchain
    devices = glob.glob("/dev/neuron[0-9]*")
    if not devices:
        raise DeclinedError(
            "there is no Neuron device; set NKI_SIMULATOR=1 to simulate one"
        )
    cores = require_core_count()
    return f"{toolchain}, Neuron devices: {len(devices)}, {_CORE_COUNT}={cores}"


def require_core_count() -> str | None:
    """Decline if NKI and the compiler would build for different numbers of cores.

    Left alone, NKI takes one and the compiler two. That fails only when the whole graph
    is compiled, which under ``jax.jit`` or ``torch.compile`` is too late to fall back.
    """
    if _simulated():
        return None
    cores = os.environ.get(_CORE_COUNT)
    flags = os.environ.get("NEURON_CC_FLAGS", "")
    given = re.findall(r"(?:-lnc|--logical-nc-config)[= ]+(\d+)", flags)
    if cores not in ("1", "2"):
        state = "not set" if cores is None else repr(cores)
        raise DeclinedError(
            f"{_CORE_COUNT} is {state}; before starting Python, run: export "
            f"{_CORE_COUNT}={given[-1] if given else '2 (on Trn1 and Inf2, 1)'}"
        )
    if given and given[-1] != cores:
        raise DeclinedError(
            f"{_CORE_COUNT} is {cores}, but NEURON_CC_FLAGS asks the compiler for "
            f"{given[-1]}; make them agree"
        )
    return cores


def _simulated() -> bool:
    return os.environ.get("NKI_SIMULATOR") == "1"


def _explain(error: Exception) -> str:
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    if missing not in ("nki", "nki.isa", "nki.language"):
        return f"NKI fails to import ({error!r}); run: {INSTALL}"
    return _missing("NKI", missing != "nki" or _installed("nki") is not None)


def _missing(name: str, placeholder: bool) -> str:
    note = " (the package from PyPI is an empty placeholder)" if placeholder else ""
    return f"{name} is not installed{note}; run: {INSTALL}"


@functools.cache  # Every call asks, and reading metadata searches the disk.
def _versions(nki: ModuleType) -> tuple[str | None, str | None]:
    own = getattr(nki, "__version__", None) or _installed("nki")
    return own, _installed("neuronx-cc")


def _installed(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def _release(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", text)[:2])
