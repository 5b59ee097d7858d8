import pytest

from portakern.integrations.torch._choice import ON_AMX
from tests.libraries.torch.conftest import compiler  # noqa: F401
from tests.support.spies import spy_on


@pytest.fixture(autouse=True)
def amx():
    """The dtypes that are left to PyTorch: none, whatever this CPU has."""
    real, ON_AMX[:] = ON_AMX[:], []
    yield ON_AMX
    ON_AMX[:] = real


@pytest.fixture
def kernels():
    """The calls that reach the CPU kernels."""
    with spy_on("numba") as calls:
        yield calls


@pytest.fixture
def any_size(monkeypatch):
    """Take small calls too."""
    monkeypatch.setattr("portakern.integrations.torch._choice.LEAST_WORK", 0)
    monkeypatch.setattr("portakern.integrations.jax._choice.LEAST_WORK", 0)
