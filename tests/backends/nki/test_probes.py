"""The probes of ``check``, on host arrays that stand in for a device's."""

from unittest import mock

import jax
import pytest
import torch

from portakern._selfcheck import neuron as probes
from tests.backends.nki.stand_ins import exposed_kernels, on_neuron

FRAMEWORKS = {name: "torch" if "torch" in name else "jax" for name in probes.PROBES}


@pytest.fixture
def frameworks(monkeypatch):
    monkeypatch.setattr(probes, "_torch", lambda: (torch, "cpu", "aot_eager"))
    monkeypatch.setattr(probes, "_jax", lambda: jax)


@pytest.mark.parametrize("name", probes.PROBES)
def test_not_tried_without_the_framework(name):
    with mock.patch.object(probes, "find_spec", return_value=None):
        assert probes.PROBES[name]().startswith("not tried: ")


def test_not_tried_without_a_device_for_jax():
    with mock.patch.object(probes, "find_spec"):
        assert probes.PROBES["jax.jit"]().startswith("not tried: JAX cannot open")


# Eager JAX compiles each operation, and differs from the jitted probe in nothing else.
@pytest.mark.parametrize("name", [x for x in probes.PROBES if "JAX" not in x])
def test_passes_where_booleans_arrive_as_bytes(chip, frameworks, name):
    chip.bools_as_bytes = True
    with on_neuron(FRAMEWORKS[name]), exposed_kernels():
        assert probes.PROBES[name]().startswith("ok, within ")
    assert {"attention", "attention_backward"} <= set(chip.launches)


def test_a_failure_names_its_cause_and_a_way_round(chip, frameworks):
    chip.generation = 2
    message = 'too late for a fallback; pass backend="portable".*needs Trn2'
    with on_neuron("jax"), pytest.raises(RuntimeError, match=message):
        probes.PROBES["jax.jit"]()


def test_a_mask_taken_for_a_bias_is_noticed(chip, frameworks):
    from portakern_nki.launch import scoring

    def as_added(*values):
        return settings(*values)._replace(mask_floor=-1e-9)

    settings = scoring.Settings
    with (
        on_neuron("torch"),
        mock.patch.object(scoring, "Settings", as_added),
        pytest.raises(RuntimeError, match=r"results are off: .*lse by"),
    ):
        probes.PROBES["torch, with a boolean mask"]()
