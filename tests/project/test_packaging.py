"""What a user installs is complete, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = [ROOT / "portakern", *sorted((ROOT / "backends").glob("portakern_*/"))]
SHIPPED = ("*.py", "py.typed", "*.cu", "*.cuh")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, *OFFLINE)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new repository of the working tree's files, without what git would ignore."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("portakern", "backends", "tests", "benches", "examples"):
        leftovers = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, copy / name, ignore=leftovers)
    for name in ("setup.cfg", "pyproject.toml", "README.rst", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    # A git hook's variables would point these commands at the real repository.
    plain = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
    plain["GIT_CONFIG_GLOBAL"] = os.devnull
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run("git", *author, *command, cwd=copy, env=plain)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", repository, "--wheel-dir", folder)
    (built,) = folder.glob("portakern-*-py3-none-any.whl")
    return built


def test_the_wheel_holds_every_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {
        path.relative_to(package.parent).as_posix()
        for package in PACKAGES
        for pattern in SHIPPED
        for path in package.rglob(pattern)
    }
    assert {f"{package.name}/py.typed" for package in PACKAGES} <= held
    assert "portakern_cupy/kernels/attention.cu" in held


def test_a_git_url_installs_just_what_the_wheel_holds(repository, wheel, tmp_path):
    pip("install", f"git+{repository.as_uri()}", "--target", tmp_path, "--no-compile")
    files = (x for x in tmp_path.rglob("*") if x.is_file())
    installed = {x.relative_to(tmp_path).as_posix(): x.read_bytes() for x in files}
    with zipfile.ZipFile(wheel) as archive:
        held = {name: archive.read(name) for name in archive.namelist()}
    for name in {*installed, *held}:
        assert ".dist-info/" in name or installed.get(name) == held.get(name), name


def test_check_passes_in_an_installed_copy(wheel, tmp_path):
    site = tmp_path / "site"
    pip("install", wheel, "--target", site, "--no-compile")
    # -S leaves .pth files unread, so an editable install cannot stand in for a
    # missing file, while the dependencies are still found.
    paths = [str(site), *map(sysconfig.get_path, ("purelib", "platlib"))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}

    def python(*arguments):
        return run(sys.executable, "-S", *arguments, cwd=tmp_path, env=environment)

    for package in ("portakern", "portakern_numba"):
        location = python("-c", f"import {package}; print({package}.__file__)")
        assert Path(location.strip()).is_relative_to(site)
    printed = python("-m", "portakern", "check", "--dtype", "float16")
    assert "\nnumba: 54 ok\n" in printed
    assert printed.endswith("Passed.\n")
