"""``python -m portakern check`` is how the owner of a device verifies the kernels."""

from portakern._selfcheck.runner import check
from tests.backends.nki.targets import open_model


def test_passes_with_every_kernel_run(chip):
    assert check(["nki"])
    kernels = "rope qk_norm_rope attention attention_backward lightning_indexer"
    assert set(chip.launches) >= set(kernels.split())


def test_fails_when_only_some_kernels_build(capsys):
    with open_model(generation=2):
        assert not check(["nki"])
    assert "needs Trn2 or later" in capsys.readouterr().out
