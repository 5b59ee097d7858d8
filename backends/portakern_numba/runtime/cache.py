"""Keep compiled kernels on disk, as object code.

Numba's own cache misses edits to a helper in another file, fails on a damaged
index, and takes importing Numba to read. This one holds a file per kernel, named
by everything that the code depends on, and treats any trouble as a miss.
A file's time of modification is that of its last use.
"""

import hashlib
import os
import re
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import llvmlite

from portakern import _contract
from portakern_numba.jobs import ARRAY_DATA, TUPLE_ITEMS
from portakern_numba.target import TARGET

_PACKAGE = Path(__file__).parents[1]
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_FILENAME = re.compile(r"[\w.-]+-(?P<fingerprint>[0-9a-f]{24})\.o")
_DAY = 24 * 60 * 60
_STALE_AFTER = 30 * _DAY


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """Return the object code stored under this name, building it if need be."""
    if (code := find(name)) is not None:
        return code
    code, filename = build(), _filename(name)
    # After an edit or an upgrade, this process may hold parts of both versions.
    if _fingerprint() != _AS_IMPORTED:
        return code
    for folder in folders():
        with suppress(OSError):
            _write(folder / filename, _checksum(filename, code) + code)
            _evict(folder)
            break
    return code


def find(name: str) -> bytes | None:
    for folder in folders():
        path = folder / _filename(name)
        if (code := _read(path)) is not None:
            with suppress(OSError):  # The folder may be read-only, or another user's.
                if time.time() - path.stat().st_mtime > _DAY:
                    os.utime(path)
            return code
    return None


def _filename(name: str) -> str:
    # Only kernels that read bfloat16 can differ in how they multiply it.
    pairs = f"-{TARGET.pair_product}" if "bfloat16" in name else ""
    return f"{name}{pairs}-{_AS_IMPORTED}.o"


def _read(path: Path) -> bytes | None:
    """Return a file's code, if this module wrote it under this name."""
    with suppress(OSError):
        stored = path.read_bytes()
        code = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] == _checksum(path.name, code):
            return code
    return None


def _evict(folder: Path) -> None:
    """Remove what other versions or CPUs have compiled, and long left unused.

    Code is read whole, so the worst that another process can meet is a miss.
    """
    with suppress(OSError):
        for path in list(folder.iterdir()):
            match = _FILENAME.fullmatch(path.name)
            if match and match["fingerprint"] != _AS_IMPORTED:
                with suppress(OSError):
                    if _is_stale(path.lstat()) and _read(path) is not None:
                        path.unlink()


def _is_stale(status: os.stat_result) -> bool:
    # A reader that may not write leaves only the time of access.
    used = max(status.st_mtime, status.st_atime)
    return stat.S_ISREG(status.st_mode) and time.time() - used > _STALE_AFTER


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


def folders() -> Iterator[Path]:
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
