"""The ``gpu`` fixture: a target that poses as some GPU and notes what is launched."""

from unittest import mock

import numpy as np
import pytest

from portakern_cupy.runtime.gpu import Gpu, Hardware, gpu_at
from tests.backends.cupy import targets
from tests.backends.cupy.emulator import FEW_PROCESSORS, GPUS
from tests.support.spies import forget_plans


class Probe:
    def __init__(self, target):
        self.target = target
        self.names = []
        self._gpu = gpu_at(target.put(np.zeros(1)).device.id)
        self._own = self._gpu.hardware
        self.pose_as("H100")

    def pose_as(self, name):
        """Choose tiles as for that GPU, or for this one where it has less."""
        wanted = GPUS[name]._replace(processors=FEW_PROCESSORS)
        self._gpu.hardware = Hardware(*map(min, wanted, self._own))
        forget_plans()

    @property
    def capability(self):
        return self._gpu.hardware.capability

    @property
    def cupy(self):
        """The module, or the emulated machine."""
        return self._gpu.cupy

    def launched(self, text):
        return any(text in name for name in self.names)


@pytest.fixture(params=targets.NAMES)
def gpu(request):
    load = Gpu.load

    def noting(self, kernel):
        function = load(self, kernel)

        def launch(*arguments, **options):
            probe.names.append(kernel.name)
            function(*arguments, **options)

        return launch

    with (
        mock.patch("portakern_cupy.runtime.gpu._gpus", {}),
        mock.patch.object(Gpu, "load", noting),
        targets.open_target(request.param) as target,
    ):
        probe = Probe(target)
        yield probe
