"""Whatever keeps NKI from running is reported with its cure."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import portakern as pk
import portakern_nki
from portakern._contract.backend import DeclinedError
from portakern_nki.runtime import installation
from tests.backends.nki import model

CURE = "--extra-index-url https://pip.repos.neuron.amazonaws.com"
CORES = "NEURON_LOGICAL_NC_CONFIG"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Give a function that fills a site directory, the only one that may hold NKI."""

    def install(**distributions):
        for name, (version, modules) in distributions.items():
            info = tmp_path / f"{name}-{version}.dist-info"
            info.mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
            for module, source in modules.items():
                (tmp_path / name).mkdir(exist_ok=True)
                (tmp_path / name / f"{module}.py").write_text(source)
        importlib.invalidate_caches()

    others = [entry for entry in sys.path if "-packages" not in entry]
    monkeypatch.delenv("NKI_SIMULATOR", raising=False)
    with model.replacing({}), mock.patch.object(sys, "path", [str(tmp_path), *others]):
        yield install


MODULES = {"__init__": "", "isa": "", "language": ""}


@pytest.mark.parametrize(
    ("distributions", "reason"),
    [
        ({}, "NKI is not installed; run"),
        ({"nki": ("0.0.1", {})}, "NKI is not installed .*empty placeholder"),
        ({"nki": ("0.0.1", {"__init__": ""})}, "NKI is not installed .*placeholder"),
        ({"nki": ("0.6.0+1a2b", MODULES)}, r"NKI 0.6.0\+1a2b is too old"),
        (
            {"nki": ("0.7.0", MODULES | {"isa": "import _gone"})},
            "fails to import.*_gone",
        ),
    ],
)
def test_unusable_nki(install, distributions, reason):
    install(**distributions)
    with pytest.raises(DeclinedError, match=f"{reason}.*{CURE}"):
        portakern_nki.describe()
    x = np.ones((2, 2), np.float32)
    with pytest.raises(pk.BackendError, match=f"{reason}.*{CURE}"):
        pk.attention(x, x, x, backend="nki")


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        ({}, f"neuronx-cc is not installed; .*{CURE}"),
        ({"neuronx_cc": ("1.0.post1", {})}, f"not installed .*placeholder.*{CURE}"),
        ({"neuronx_cc": ("2.27.1", {})}, "no Neuron device; set NKI_SIMULATOR=1"),
    ],
)
def test_nki_with_nothing_to_run_on(install, compiler, reason):
    install(nki=("0.10.0", MODULES), **compiler)
    with (
        mock.patch.object(installation.glob, "glob", return_value=[]),
        pytest.raises(DeclinedError, match=reason),
    ):
        portakern_nki.describe()


@pytest.fixture
def device(install, monkeypatch):
    install(nki=("0.7.0", MODULES), neuronx_cc=("2.27.1", {}))
    monkeypatch.setattr(installation.glob, "glob", lambda _: ["/dev/neuron0"])
    monkeypatch.delenv(CORES, raising=False)
    monkeypatch.delenv("NEURON_CC_FLAGS", raising=False)


def test_describes_a_device(device, monkeypatch):
    monkeypatch.setenv(CORES, "2")
    monkeypatch.setenv("NEURON_CC_FLAGS", "--lnc=2")
    expected = f"NKI 0.7.0, neuronx-cc 2.27.1, Neuron devices: 1, {CORES}=2"
    assert portakern_nki.describe() == expected


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, f"not set; .*export {CORES}=2"),
        ({CORES: "4"}, f"is '4'; .*export {CORES}=2"),
        ({"NEURON_CC_FLAGS": "-O1 --logical-nc-config 1"}, f"export {CORES}=1"),
        ({CORES: "2", "NEURON_CC_FLAGS": "--lnc=1"}, "asks the compiler for 1"),
    ],
)
def test_the_core_count_must_be_the_compilers(device, monkeypatch, settings, reason):
    for setting in settings.items():
        monkeypatch.setenv(*setting)
    with pytest.raises(DeclinedError, match=reason):
        portakern_nki.describe()
    x = np.ones((2, 2), np.float32)
    with pytest.raises(pk.BackendError, match=reason):
        pk.attention(x, x, x, backend="nki")


@pytest.mark.parametrize("page", ["README.rst", "docs/neuron.rst"])
def test_the_recipes_set_the_core_count(page):
    assert f"export {CORES}=2" in (Path(__file__).parents[3] / page).read_text()


def test_a_simulation_is_described_as_one(chip):
    assert portakern_nki.describe() == "NKI 0.7.0+model, simulated on the CPU"
    assert "nki" in pk.available_backends()
