"""Each rule of the model rejects a kernel that breaks it."""

import numpy as np
import pytest

from tests.backends.nki import model
from tests.backends.nki.broken import caution, execution, operands  # noqa: F401
from tests.backends.nki.broken.parts import BROKEN, psum, tile, use_together
from tests.backends.nki.model import Rule, RuleError
from tests.backends.nki.model import isa as nisa
from tests.backends.nki.model import language as nl


def run(body, *arguments, **settings):
    """Run a body. Unless it gives a result, a valid one is supplied."""

    def kernel(x, *_):
        result = body(x)
        if result is None:
            result = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
            nisa.dma_copy(dst=result, src=x)
        return result

    with model.running(**{"cores": 1, **settings}):
        return model.jit(kernel)(*arguments or [np.ones((128, 512), np.float32)])


@pytest.mark.parametrize(("body", "rule", "message", "settings"), BROKEN)
def test_rejects(body, rule, message, settings):
    with pytest.raises(RuleError, match=message) as caught:
        run(body, **settings)
    assert caught.value.rule is rule


CAUTIONS = [case for case in BROKEN if case.values[1] is Rule.CAUTION]


@pytest.mark.parametrize(("body", "rule", "message", "settings"), CAUTIONS)
def test_accepts_what_only_caution_rejects(body, rule, message, settings):
    assert (run(body, **settings | {"cautious": False}) == 1).all()


def test_every_rule_has_a_kernel_that_breaks_it():
    assert {case.values[1] for case in BROKEN} == set(Rule)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.ones((2, 2))], "no float64"),
        ([np.ones((2, 2), np.float32).T], "dense and aligned"),
        ([np.ones((2, 2), np.float32), [1]], "not a compile-time constant"),
        ([np.ones((2, 2), np.float32), (np.int64(1),)], "not a compile-time constant"),
    ],
)
def test_rejects_arguments(arguments, message):
    with pytest.raises(RuleError, match=message):
        run(lambda x: None, *arguments)


def test_dead_tiles_take_no_room():
    def body(x):
        for _ in range(3):
            use_together([tile(1, 4096) for _ in range(12)])
            use_together([psum(1, 1) for _ in range(8)])

    assert (run(body) == 1).all()
