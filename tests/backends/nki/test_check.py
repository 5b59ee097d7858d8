"""``python -m portakern check`` is how the owner of a device verifies the kernels."""

from unittest import mock

from portakern._selfcheck.neuron import PROBES
from portakern._selfcheck.runner import CASES, check
from tests.backends.nki.targets import open_model


def test_passes_with_every_kernel_run(chip, capsys):
    assert check(["nki"])
    printed = capsys.readouterr().out
    assert f"{len(PROBES)} not tried" in printed
    lines = [x for x in printed.splitlines() if "pages" in x]
    assert len(lines) == (4 + 5 * 3) * 2
    assert all("unsupported: the nki back end cannot run" in line for line in lines)
    kernels = "rope qk_norm_rope attention attention_backward lightning_indexer"
    assert set(chip.launches) >= set(kernels.split())


def test_a_probe_that_fails_fails_the_check(chip, monkeypatch, capsys):
    monkeypatch.setattr("portakern._selfcheck.runner.CASES", {"rope": CASES["rope"]})
    monkeypatch.setitem(PROBES, "jax.jit", mock.Mock(side_effect=RuntimeError("why")))
    assert not check(["nki"], ["float16"])
    assert "ERROR: why" in capsys.readouterr().out


def test_fails_when_only_some_kernels_build(capsys):
    with open_model(generation=2):
        assert not check(["nki"], ["float16"], ["rope", "indexer", "attention +"])
    assert "needs Trn2 or later" in capsys.readouterr().out
