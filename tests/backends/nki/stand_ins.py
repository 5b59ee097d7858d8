"""Host arrays in place of a Neuron device's."""

import contextlib
from unittest import mock

import torch

from portakern import _dispatch
from portakern._libraries.jax.adapter import LIBRARY as JAX
from portakern._libraries.torch import adapter, eager
from portakern._libraries.torch.neuron import expose_kernels


@contextlib.contextmanager
def on_neuron(framework):
    """Tell an adapter that its arrays are on Neuron, and hide their memory from it."""
    library = {"torch": adapter.LIBRARY, "jax": JAX}[framework]
    with (
        mock.patch.object(library, "native_backend", return_value="nki"),
        mock.patch.object(library, "host_view", return_value=None),
        mock.patch.object(library, "footprint", return_value=None),
        # As for any tensor on a device, NumPy cannot borrow its memory.
        mock.patch.object(eager, "as_numpy_views", side_effect=TypeError),
        mock.patch.object(_dispatch, "_reported", set()),
    ):
        yield


@contextlib.contextmanager
def exposed_kernels():
    """Do for a while what the adapter does where torch-neuronx is installed."""
    with torch.library._scoped_library("portakern", "FRAGMENT") as library:
        expose_kernels(adapter._run, adapter.LIBRARY.native_backend, library)
        yield
    torch.compiler.reset()
