"""A release of PyTorch or JAX that is too old gets a message, not a traceback."""

import importlib
import tomllib

import pytest

from portakern._libraries.versions import OLDEST


def load_adapter_with(monkeypatch, name, version):
    package = importlib.import_module(f"portakern._libraries.{name}")
    monkeypatch.setattr(importlib.import_module(name), "__version__", version)
    return importlib.reload(package)


@pytest.mark.parametrize(
    ("name", "version"), [("jax", "0.6.0"), ("jax", "0.4.38"), ("torch", "2.1.2+cu121")]
)
def test_an_older_release_is_refused(monkeypatch, name, version):
    with pytest.raises(ImportError) as refusal:
        load_adapter_with(monkeypatch, name, version)
    assert f"{name} {OLDEST[name]} or later, and found {version}" in str(refusal.value)


@pytest.mark.parametrize("name", OLDEST)
@pytest.mark.parametrize("spelling", ["{}", "{}.dev20250101", "{}.0a0+git12", "10.0"])
def test_the_oldest_release_and_later_ones_are_taken(monkeypatch, name, spelling):
    assert load_adapter_with(monkeypatch, name, spelling.format(OLDEST[name]))


@pytest.mark.parametrize("name", OLDEST)
def test_the_package_declares_the_same_release(request, name):
    settings = tomllib.loads((request.config.rootpath / "pyproject.toml").read_text())
    extras = settings["project"]["optional-dependencies"]
    assert extras[name] == [f"{name}>={OLDEST[name]}"]


def test_a_torch_without_a_compiler_gets_the_message_and_spares_numpy(python):
    python(
        """
        import sys, types, numpy as np, pytest, portakern as pk

        torch = sys.modules["torch"] = types.ModuleType("torch")
        torch.__version__, torch.Tensor = "1.13.1", type("Tensor", (), {})
        x = np.ones((2, 4), np.float32)
        assert (pk.attention(x, x, x, backend="portable") == 1).all()
        with pytest.raises(ImportError, match="or later, and found 1.13.1"):
            pk.attention(*[torch.Tensor()] * 3)
        """
    )
