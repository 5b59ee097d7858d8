"""``python -m portakern check`` is how the owner of a device verifies the kernels."""

from portakern._selfcheck.runner import check
from tests.backends.nki.targets import open_model


def test_passes_with_every_kernel_run(chip, capsys):
    assert check(["nki"])
    lines = [x for x in capsys.readouterr().out.splitlines() if "pages" in x]
    assert len(lines) == (4 + 5 * 3) * 2
    assert all("unsupported: the nki back end cannot run" in line for line in lines)
    kernels = "rope qk_norm_rope attention attention_backward lightning_indexer"
    assert set(chip.launches) >= set(kernels.split())


def test_fails_when_only_some_kernels_build(capsys):
    with open_model(generation=2):
        assert not check(["nki"])
    assert "needs Trn2 or later" in capsys.readouterr().out
