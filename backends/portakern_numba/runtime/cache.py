"""Keep compiled kernels on disk, as object code.

Numba's own cache misses edits to a helper in another file, fails on a damaged
index, and takes importing Numba to read. This one holds a file per kernel, named
by everything that the code depends on, and treats any trouble as a miss.
"""

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import llvmlite

from portakern import _contract
from portakern_numba.jobs import ARRAY_DATA, TUPLE_ITEMS
from portakern_numba.target import TARGET

_PACKAGE = Path(__file__).parents[1]
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """Return the object code stored under this name, building it if need be."""
    # Only kernels that read bfloat16 can differ in how they multiply it.
    pairs = f"-{TARGET.pair_product}" if "bfloat16" in name else ""
    filename = f"{name}{pairs}-{_AS_IMPORTED}.o"
    for folder in _folders():
        with suppress(OSError):
            stored = (folder / filename).read_bytes()
            code = stored[_CHECKSUM_BYTES:]
            if stored[:_CHECKSUM_BYTES] == _checksum(filename, code):
                return code
    code = build()
    # After an edit or an upgrade, this process may hold parts of both versions.
    if _fingerprint() != _AS_IMPORTED:
        return code
    for folder in _folders():
        with suppress(OSError):
            _write(folder / filename, _checksum(filename, code) + code)
            break
    return code


def _fingerprint() -> str:
    folders = _PACKAGE, Path(_contract.__file__).parent
    sources = [source for x in folders for source in sorted(x.rglob("*.py"))]
    versions = llvmlite.__version__, sys.version
    headers = ARRAY_DATA, TUPLE_ITEMS  # Builds of one Python version may differ.
    target = TARGET._replace(pair_product=None)
    digest = hashlib.sha256(repr((target, versions, headers)).encode())
    for source in sources:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


_AS_IMPORTED = _fingerprint()


def _checksum(filename: str, code: bytes) -> bytes:
    return hashlib.sha256(filename.encode() + code).digest()


def _folders() -> Iterator[Path]:
    if chosen := os.environ.get("PORTAKERN_CACHE_DIR"):
        yield Path(chosen)
        return
    if base := os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA"):
        yield Path(base, "portakern")
    with suppress(RuntimeError):  # There may be no home folder.
        yield Path.home() / ".cache" / "portakern"
    yield _PACKAGE / "__pycache__"


def _write(path: Path, content: bytes) -> None:
    """Write a file whole or not at all: other processes may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        draft = Path(staging, path.name)
        draft.write_bytes(content)
        draft.replace(path)
