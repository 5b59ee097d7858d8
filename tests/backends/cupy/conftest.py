"""The ``gpu`` fixture: a target that poses as some GPU and notes what is launched."""

from unittest import mock

import numpy as np
import pytest

from portakern_cupy.runtime import gpu as _gpu
from portakern_cupy.runtime import job as _job
from tests.backends.cupy import targets
from tests.backends.cupy.emulator import FEW_PROCESSORS, GPUS


class Probe:
    def __init__(self, target):
        self.target = target
        self.names = []
        self._gpu = _gpu.gpu_of(target.put(np.zeros(1)).device)
        self._own = self._gpu.hardware
        self.pose_as("H100")

    def pose_as(self, name):
        """Choose tiles as for that GPU, or for this one where it has less."""
        wanted = GPUS[name]._replace(processors=FEW_PROCESSORS)
        self._gpu.hardware = _gpu.Hardware(*map(min, wanted, self._own))

    @property
    def capability(self):
        return self._gpu.hardware.capability

    def launched(self, text):
        return any(text in name for name in self.names)


@pytest.fixture(params=targets.NAMES)
def gpu(request):
    launch = _job.Job.launch

    def note(job, kernel, *arguments):
        probe.names.append(kernel.name)
        launch(job, kernel, *arguments)

    with (
        mock.patch.object(_gpu, "_gpus", {}),
        mock.patch.object(_job.Job, "launch", note),
        targets.open_target(request.param) as target,
    ):
        probe = Probe(target)
        yield probe
