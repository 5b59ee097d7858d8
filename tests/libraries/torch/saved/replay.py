"""Load a saved program, and compare what it gives with what was recorded."""

import torch

from tests.libraries.torch.saved.write import gradients_of
from tests.support.accuracy import (
    GRADIENT_FACTOR,
    assert_rows_close,
    assert_same,
    tolerance,
)
from tests.support.targets import from_torch


def load(path):
    """Return the program as a function, and its recorded runs."""
    return torch.export.load(path).module(), torch.load(path.with_suffix(".pt"))


def check_results(program, runs):
    for run in runs:
        for result, expected in zip(
            program(*run["inputs"]), run["results"], strict=True
        ):
            _compare(result, expected)


def check_gradients(program, runs, coarsest):
    """`coarsest` is the dtype to which the program rounds on the way."""
    for run in runs:
        gradients = gradients_of(program, run["inputs"], run["douts"])
        for gradient, expected in zip(gradients, run["gradients"], strict=True):
            _compare(gradient, expected, GRADIENT_FACTOR * tolerance(None, coarsest))


def _compare(actual, expected, limit=None):
    assert actual.dtype == expected.dtype
    actual, expected = from_torch(actual), from_torch(expected)
    if expected.dtype.kind == "i":
        assert_same(actual, expected)
    else:
        assert_rows_close(actual, expected, limit or tolerance(None, expected.dtype))
