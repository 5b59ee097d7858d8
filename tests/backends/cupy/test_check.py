"""``python -m portakern check`` is how the owner of a GPU verifies the kernels."""

import sys

import pytest

from portakern.__main__ import main
from portakern._contract.dtypes import FLOATS
from portakern._selfcheck import runner
from tests.backends.cupy.emulator import emulate
from tests.backends.cupy.emulator.machine import Namespace

COMMAND = ["check", "--backend", "cupy"]


@pytest.fixture
def machine(monkeypatch):
    """One dtype and no repeats, to spare the emulator."""
    monkeypatch.setattr(runner, "FLOATS", {"float16": FLOATS["float16"]})
    monkeypatch.setattr(runner, "_best_time", lambda call, xp: call() and 0.0)
    with emulate() as machine, monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", Namespace())
        yield machine


def test_passes_with_every_operation_run(machine):
    assert main(COMMAND) == 0
    kernels = "rope attention attention_dkdv indexer_top_k sparse_attention"
    assert set(machine.kernels()) >= set(kernels.split())


def test_fails_when_kernels_write_nothing(machine, capsys):
    machine.dry = True
    assert main(COMMAND) == 1
    assert "50 MISMATCH" in capsys.readouterr().out


def test_a_new_process_takes_over_after_a_fault(machine, capfd):
    """That one has no emulator, which shows that it is another."""
    machine.edit = lambda _: 1 / 0
    assert main([*COMMAND, "unrounded"]) == 1
    _, first, second = capfd.readouterr().out.split("attention, unrounded")
    assert "ZeroDivisionError" in first
    assert "cudaError" in second or "ok" in second.splitlines()[0]
