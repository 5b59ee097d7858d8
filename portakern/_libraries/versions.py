"""The oldest releases of array libraries that their adapters work with."""

import re
from types import ModuleType

OLDEST = {"jax": "0.6.1", "torch": "2.11"}


def require_supported(library: ModuleType) -> None:
    """Refuse an older release, before its adapter trips over something missing."""
    name, found = library.__name__, library.__version__
    if _numbers(found) < _numbers(OLDEST[name]):
        raise ImportError(
            f"portakern needs {name} {OLDEST[name]} or later, and found {found}; "
            f"upgrade {name}, or pass NumPy arrays"
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
