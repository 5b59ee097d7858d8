"""The drop-ins' benchmarks run, and time nothing that is wrong."""

import pytest

from benches.harness.checking import WrongResultError
from benches.harness.section import Settings
from benches.harness.timing import Effort
from benches.report.tables import terminal_line
from benches.sections import dropin_calls, dropin_models
from tests.integrations.dropins.conftest import any_size, kernels  # noqa: F401
from tests.support.spies import intercept

ONCE = Settings("numba", Effort(1, 0.0), True, [])
pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors")


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr("benches.harness.timing.settle", lambda: None)


@pytest.mark.parametrize("name", ["PyTorch", "JAX jit, train"])
def test_a_call_is_said_to_be_taken_only_if_it_is(name):
    (case,) = (x for x in dropin_calls.CASES if x.name == name)
    small = dropin_calls.measure(case, 4, ONCE)
    with pytest.MonkeyPatch.context() as change:
        for library in ("torch", "jax"):
            change.setattr(f"portakern.integrations.{library}._choice.LEAST_WORK", 0)
        taken = dropin_calls.measure(case, 4, ONCE)
    assert "original" in terminal_line("dropin_calls", small)
    assert "portakern" in terminal_line("dropin_calls", taken)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    "name",
    [
        "encoder, short, padded",
        "encoder, short, train, dropout",
        "decoder, late step",
        "vision transformer",
        "video block",
    ],
)
def test_each_model_reaches_the_kernels(name, kernels):  # noqa: F811
    (case,) = (x for x in dropin_models.CASES if x.name == name)
    row = dropin_models.measure(case._replace(rows=2, tokens=16), ONCE)
    assert terminal_line("dropin_models", row).endswith("x")
    assert kernels


@pytest.mark.usefixtures("any_size")
def test_a_wrong_model_is_never_timed():
    case = dropin_models.CASES[0]._replace(rows=1, tokens=16)
    doubled = intercept("numba", lambda run, call: (2 * run(call)[0], None))
    with doubled, pytest.raises(WrongResultError):
        dropin_models.measure(case, ONCE)
