"""Whatever state the compile cache is in, the result is right."""

import io
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import portakern as pk
import portakern_numba
from portakern import _contract
from portakern_numba.runtime import cache, loading
from tests.backends.numba.calls import NUMBA, ROPE_KEY
from tests.support import cases, checks
from tests.support.cases import Shape
from tests.support.spies import intercept, spy_on_loads

# Only compiling imports Numba.
CALL = """
import sys
{}
from tests.backends.numba.calls import check_rope
check_rope()
print("compiled" if "numba" in sys.modules else "loaded")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PORTAKERN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def good_code():
    keys = [("sharing",), ROPE_KEY]
    builders = {"-".join(key): partial(loading._compile, *key) for key in keys}
    return {name: cache.cached(name, build) for name, build in builders.items()}


@pytest.fixture
def entry(good_code, folder):
    """Fill the cache with all that `CALL` needs, and return the kernel's file."""
    for name in good_code:
        cache.cached(name, partial(good_code.get, name))
    (path,) = folder.glob("rope*")
    return path


@pytest.fixture
def installed(tmp_path):
    """Copy the back end, for a test to alter."""
    source, copy = Path(portakern_numba.__file__).parent, tmp_path / "portakern_numba"
    return shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))


def use(installed):
    return f"sys.path.insert(0, {str(installed.parent)!r})\n"


def test_two_processes_fill_an_empty_cache_for_a_third(python, folder, tmp_path):
    meet = (
        "import os, time\n"
        f"os.makedirs({str(tmp_path / 'ready')!r} + f'/{{os.getpid()}}')\n"
        f"while len(os.listdir({str(tmp_path / 'ready')!r})) < 2: time.sleep(0.01)"
    )
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(python, [CALL.format(meet)] * 2)) == ["compiled\n"] * 2
    assert len(list(folder.iterdir())) == 2
    assert python(CALL.format("")) == "loaded\n"


def test_a_truncated_cache_is_mended(python, entry):
    entry.write_bytes(entry.read_bytes()[:-1000])
    assert [python(CALL.format("")) for _ in range(2)] == ["compiled\n", "loaded\n"]


@pytest.mark.parametrize("damage", ["empty", "flipped", "swapped", "folder"])
def test_any_damage_is_a_miss(folder, damage):
    cache.cached("one", lambda: b"first")
    cache.cached("two", lambda: b"other")
    one, two = sorted(folder.iterdir())
    contents = {
        "empty": b"",
        "flipped": one.read_bytes()[:-1] + b"T",
        "swapped": two.read_bytes(),
    }
    if damage == "folder":
        one.unlink()
        one.mkdir()
    else:
        one.write_bytes(contents[damage])
    assert cache.cached("one", lambda: b"rebuilt") == b"rebuilt"
    assert cache.cached("two", lambda: b"rebuilt") == b"other"


def test_another_cpu_does_not_share_the_cache(python, entry, folder):
    assert python(CALL.format(""), NUMBA_CPU_NAME="generic") == "compiled\n"
    assert python(CALL.format("")) == "loaded\n"
    # Not even under this CPU's file name.
    (foreign,) = set(folder.glob("rope*")) - {entry}
    foreign.replace(entry)
    assert cache.cached(entry.name.rpartition("-")[0], lambda: b"new") == b"new"


def test_an_edited_helper_takes_effect(python, entry, installed):
    script = f"""import sys
{use(installed)}
import numpy as np
import portakern as pk
x, zero = np.ones((1, 2), "float32"), np.zeros((1, 1), "float32")
print(pk.rope(x, zero + 1, zero, backend="numba")[0, 0], "numba" in sys.modules)
"""
    assert python(script) == "1.0 False\n"
    with (installed / "simd" / "vector.py").open("a") as source:
        source.write("\nemit_fma = lambda builder, a, b, c: constant(a.type, 7.0)\n")
    assert python(script) == "7.0 True\n"


def test_every_file_of_the_contract_is_in_the_fingerprint(tmp_path, monkeypatch):
    copy = shutil.copytree(Path(_contract.__file__).parent, tmp_path / "_contract")
    monkeypatch.setattr(_contract, "__file__", str(copy / "__init__.py"))
    sources, fingerprints = list(copy.glob("*.py")), {cache._fingerprint()}
    for source in sources:
        source.write_text(source.read_text() + "# edited")
        fingerprints.add(cache._fingerprint())
    assert len(fingerprints) == len(sources) + 1 > 2


def test_code_built_across_an_edit_is_not_kept(folder, monkeypatch):
    monkeypatch.setattr(cache, "_fingerprint", lambda: "edited")
    assert cache.cached("kernel", lambda: b"mixed") == b"mixed"
    assert not folder.exists()


def test_a_read_only_install_with_no_home(python, installed):
    # Root ignores permissions, but cannot make a folder where a file stands.
    (installed / "__pycache__").touch()
    before = set(installed.rglob("*"))
    homeless = """
import os, pathlib
sys.dont_write_bytecode = True
for name in ("PORTAKERN_CACHE_DIR", "XDG_CACHE_HOME", "LOCALAPPDATA"):
    os.environ.pop(name, None)
os.path.expanduser = lambda path: path  # As it does for a user with no home.
"""
    assert python(CALL.format(use(installed) + homeless)) == "compiled\n"
    assert set(installed.rglob("*")) == before


def test_an_unusable_folder_gives_way_to_the_next(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.delenv("PORTAKERN_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    cache.cached("kernel", lambda: b"code")
    assert cache.cached("kernel", lambda: b"rebuilt") == b"code"
    assert len(list((tmp_path / ".cache" / "portakern").iterdir())) == 1


def age(path, days, read=None):
    now = time.time()
    times = [now - 24 * 3600 * x for x in (days if read is None else read, days)]
    os.utime(path, tuple(times), follow_symlinks=False)


def store_as_another_version(folder, name):
    with mock.patch.multiple(
        cache, _AS_IMPORTED="0" * 24, _fingerprint=lambda: "0" * 24
    ):
        cache.cached(name, lambda: b"theirs")
    return folder / f"{name}-{'0' * 24}.o"


def test_a_build_evicts_only_what_another_version_has_long_left_unused(folder):
    cache.cached("ours", lambda: b"code")
    names = "stale", "recent", "read-only", "damaged"
    stale, recent, read, damaged = (store_as_another_version(folder, x) for x in names)
    damaged.write_bytes(b"\x7fELF, or anything else that a user has named like ours")
    (folder / "notes.o").write_bytes(stale.read_bytes())
    (folder / stale.name.replace("stale", "folder")).mkdir()
    os.mkfifo(folder / stale.name.replace("stale", "pipe"))  # Reading it would hang.
    (folder / stale.name.replace("stale", "link")).symlink_to(recent)
    before = set(folder.iterdir())
    for path in before:
        age(path, 31)
    age(recent, 29)
    age(read, 31, read=1)

    assert cache.cached("ours", lambda: b"rebuilt") == b"code"
    assert set(folder.iterdir()) == before, "a warm start looks at no other file"
    age(folder / cache._filename("ours"), 31)
    cache.cached("new", lambda: b"code")
    assert before - set(folder.iterdir()) == {stale}


def test_a_use_keeps_a_file_from_eviction(folder):
    path = store_as_another_version(folder, "kernel")
    age(path, 31)
    store_as_another_version(folder, "kernel")
    assert time.time() - path.stat().st_mtime < 3600
    cache.cached("new", lambda: b"code")
    assert path.exists()


@pytest.mark.parametrize("failing", ["os.utime", "pathlib.Path.unlink"])
def test_files_of_other_users_do_no_harm(folder, failing):
    cache.cached("ours", lambda: b"code")
    store_as_another_version(folder, "kernel")
    for path in folder.iterdir():
        age(path, 31)
    with mock.patch(failing, side_effect=PermissionError):
        assert cache.cached("ours", lambda: b"rebuilt") == b"code"
        assert cache.cached("new", lambda: b"new") == b"new"
    assert cache.find("new") == b"new"


@pytest.mark.parametrize("stream", ["terminal", "pipe", "closed", "none"])
def test_only_a_terminal_is_told_of_compiling_and_only_once(folder, stream):
    stderr = io.StringIO()
    if stream == "terminal":
        stderr.isatty = lambda: True
    cache.cached("stored", lambda: b"code")
    if stream == "closed":
        stderr.close()
    said = []
    with (
        mock.patch("sys.stderr", None if stream == "none" else stderr),
        mock.patch.multiple(
            loading, _compile=lambda _: b"code", _link=lambda *_: {}, _loaded={}
        ),
    ):
        loading._announce.cache_clear()
        for name in ("stored", "first", "second"):
            loading._load((), name)
            said.append(0 if stderr.closed else stderr.getvalue().count("compiling"))
    assert said == ([0, 1, 1] if stream == "terminal" else [0, 0, 0])


@pytest.mark.parametrize(("q_len", "kernel"), [(37, "attention"), (1, "decode")])
def test_attention_loads_only_the_kind_of_kernel_that_it_runs(rng, q_len, kernel):
    with spy_on_loads("attention_kernels") as loads:
        checks.check_attention(NUMBA, *cases.qkv(rng, Shape((1,), 2, 2, q_len, 53)))
    assert {load.name for load in loads} == {f"{kernel}.attend"}


@pytest.mark.parametrize("q_len", [1, 4, 5, 600])
@pytest.mark.parametrize("is_packed", [False, True])
def test_preparing_loads_all_that_a_dense_call_runs(rng, q_len, is_packed):
    """JAX prepares while it traces, and cannot hear Ctrl-C when it runs."""
    q, k, v = cases.qkv(rng, Shape((1,), 4, 2, q_len, 2000))
    starts = np.where(np.arange(q_len) < q_len - 1, 0, 1000)[None]  # a prompt, a step
    options = {"key_range": (starts, starts + 1000)} if is_packed else {}

    def run_prepared(run, call):
        prepared = len(loads)
        results = run(call)
        assert len(loads) == prepared > 0
        return results

    with spy_on_loads("attention_kernels") as loads, intercept("numba", run_prepared):
        checks.check_attention(NUMBA, q, k, v, **options)


def test_new_shapes_strides_and_options_compile_nothing(rng, monkeypatch):
    def call_everything(shape, view, name):
        dout, q, k, v = cases.viewed(view, cases.backward_inputs(rng, shape))
        options = cases.attention_options(rng, shape)[name]
        checks.gradients(NUMBA, dout, q, k, v, **options)
        indices = NUMBA.run(pk.lightning_indexer, q, k, dout[..., 0], 5)
        NUMBA.run(pk.sparse_attention, q, k, v, indices)
        NUMBA.run(pk.rope, q, *cases.tables(rng, (shape.q_len, shape.dim // 2)))

    for shape in (cases.SMALL, Shape((1,), 1, 1, 1, 2000)):
        call_everything(shape, np.copy, "plain")
        call_everything(shape, np.copy, "softcap")  # One extra builds them all.
    loaded = []
    monkeypatch.setattr(loading, "_load", lambda *key: loaded.append(key))
    for size, view in enumerate(cases.VIEWS.values(), 1):
        shape = Shape((size,), 2 * size, size, size**2, 300 * size, 6 * size, 7)
        call_everything(shape, view, cases.ATTENTION_OPTIONS[-size])
    assert not loaded
