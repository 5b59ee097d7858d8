"""The NKI back end as a target of the shared suite.

The kernels run on a Neuron device if there is one, else on AWS's simulator if NKI is
installed, else on the model.
"""

import contextlib
import glob
import os
from unittest import mock

import numpy as np

from portakern._contract.backend import DeclinedError
from portakern_nki.runtime.installation import require_nki
from tests.backends.nki import model
from tests.support.targets import Target

TARGET = Target(
    name="nki",
    backend="nki",
    put=np.asarray,
    get=np.asarray,
    dtypes=("float32", "bfloat16", "float16"),
    operations=("rope", "attention", "attention_backward", "lightning_indexer"),
    float32_tolerance=3e-4,
    lacks=("dropout", "block_table", "k_scale"),
    slow=True,
)
NAMES = [TARGET.name]


@contextlib.contextmanager
def open_model(**settings):
    """Run the kernels on the model, whatever is installed. Gives its `Machine`."""
    with model.installed(cautious=True, **settings) as chip, _simulating():
        yield chip


def open_nki():
    try:
        with _simulating():
            require_nki()
    except DeclinedError:
        return open_model()
    return contextlib.nullcontext() if glob.glob("/dev/neuron*") else _simulating()


def _simulating():
    """Send every jitted call through ``nki.simulate``."""
    return mock.patch.dict(os.environ, NKI_SIMULATOR="1")


@contextlib.contextmanager
def open_target(name):
    with open_nki():
        yield TARGET
