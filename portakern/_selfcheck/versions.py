"""What a bug report needs to say about the machine."""

import os
import platform
from importlib import metadata

_PACKAGES = (
    *("numpy", "numba", "llvmlite", "ml-dtypes", "array-api-compat", "torch", "jax"),
    *("cupy", "nvidia-cuda-nvrtc", "nki", "neuronx-cc", "libneuronxla"),
)
_VARIABLES = (
    *("PORTAKERN_", "NUMBA_", "CUPY_", "CUDA_VISIBLE_DEVICES", "NEURON_CC_FLAGS"),
    *("NEURON_LOGICAL_NC_CONFIG", "NEURON_PLATFORM_TARGET", "NEURON_RT_VISIBLE_CORES"),
)


def describe_machine() -> str:
    """Each name above also matches those that begin with it, such as cupy-cuda13x."""
    packages = {
        f"{name} {x.version}"
        for x in metadata.distributions()
        if (name := (x.name or "").lower().replace("_", "-")).startswith(_PACKAGES)
    }
    variables = [f"{n}={x}" for n, x in os.environ.items() if n.startswith(_VARIABLES)]
    system = f"Python {platform.python_version()} on {platform.platform()}"
    return "\n".join([system, ", ".join(sorted(packages)), *sorted(variables)])
