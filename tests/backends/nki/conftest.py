import pytest

from tests.backends.nki.targets import TARGET, open_model, open_nki

# What AWS leaves open, taken the other way than the model's defaults take it.
OTHER_CHIP = {
    "cores": 1,
    "maximum_drops_nan": True,
    "sums_after_cast": True,
    "bools_as_bytes": True,
}


@pytest.fixture(params=["default", "other-chip"])
def nki(request):
    """Run on the best NKI there is, and again on the model with its other settings."""
    with open_nki() if request.param == "default" else open_model(**OTHER_CHIP):
        yield TARGET


@pytest.fixture
def chip():
    """The model's `Machine`, which counts launches, programs and instructions."""
    with open_model() as machine:
        yield machine
