"""``python -m tests.backends.cupy.mock_runtime -m MODULE ...`` runs a module on it."""

import runpy
import sys

from tests.backends.cupy.mock_runtime.install import install

cuda = install()
flag, *sys.argv = sys.argv[1:]
assert flag == "-m"
try:
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
finally:
    if cuda.faults:
        sys.exit("".join(cuda.faults))
