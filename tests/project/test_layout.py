"""No test drops out of a run, and no page points nowhere, because a file has moved."""

import importlib.util
import re
import subprocess
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ("backends", "benches", "docs", "examples", "portakern", "tests", ".ci")
MADE_BY_RUNS = ("docs/_build", "benches/results/gpu.json")
PAGES = ("README.rst", "docs/*.rst", "Makefile", ".ci/*", "benches/*.py")

DEFINES_A_TEST = re.compile(r"^\s*(async def test|def test|class Test)", re.MULTILINE)
FROM_THE_ROOT = re.compile(rf"(?<![\w./-])(?:{'|'.join(FOLDERS)})/[\w./*-]*(?<!\.)")
# A name in double backquotes may leave out the folders above it.
QUOTED = re.compile(r"``([\w./]+(?:/|\.py|\.cuh?|\.cfg|\.toml))``")
MODULE = re.compile(r"(?:-m |``)((?:benches|examples|tests)(?:\.\w+)+)")


@pytest.fixture(scope="module")
def files():
    """Every file that is committed, or would be."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    found = [PurePosixPath(name) for name in names if (ROOT / name).is_file()]
    assert PurePosixPath("tests/project/test_layout.py") in found
    return found


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def test_every_testpath_exists(pytestconfig):
    assert [
        x for x in pytestconfig.getini("testpaths") if not (ROOT / x).exists()
    ] == []


def test_every_test_file_is_where_pytest_collects(files, pytestconfig):
    roots, skipped = map(pytestconfig.getini, ("testpaths", "norecursedirs"))
    for path in filter(lambda x: x.match("test_*.py"), files):
        assert any(map(path.is_relative_to, roots)), f"{path} is outside testpaths"
        for folder in path.parents[:-1]:
            assert not any(fnmatch(folder.name, x) for x in skipped), folder
            assert folder / "__init__.py" in files, f"{folder} is not a package"


def test_tests_are_in_test_files_and_nowhere_else(files):
    modules = [path for path in files if path.suffix == ".py"]
    with_tests = {path for path in modules if DEFINES_A_TEST.search(read(path))}
    assert with_tests == {path for path in modules if path.match("test_*.py")}


def named(files, pattern):
    """Map each name that the pages hold to a page that holds it."""
    pages = [path for path in files if any(fnmatch(str(path), x) for x in PAGES)]
    found = {name: str(page) for page in pages for name in pattern.findall(read(page))}
    assert found
    return found


def absent(files, names, above=""):
    paths = {f"/{x}" for path in files for x in (path, *path.parents)}
    return [
        f"{page}: {name}"
        for name, page in names.items()
        if name not in MADE_BY_RUNS
        and not any(fnmatch(x, f"{above}/{name.rstrip('/')}") for x in paths)
    ]


def test_the_paths_that_pages_name_exist(files):
    assert absent(files, named(files, FROM_THE_ROOT)) == []


def test_the_files_that_pages_name_without_their_folders_exist(files):
    assert absent(files, named(files, QUOTED), above="*") == []


def test_the_modules_that_pages_name_exist(files):
    assert [x for x in named(files, MODULE) if not importlib.util.find_spec(x)] == []
