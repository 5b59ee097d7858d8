"""Count the work that emulated kernels do."""

from unittest import mock

import numpy as np

from tests.backends.cupy.emulator import build, emulate
from tests.support.targets import Target


def products_of_each_block(check, *arguments, processors=2, only="", **options):
    """Check a call, and count the mma instructions of the blocks that have any.

    Those count whose kernel's name starts with `only`.
    """
    counts, launch = [], build.launch

    def one_by_one(source, name, blocks, *rest):
        for block in blocks:
            before = build.counter("mma_count")
            launch(source, name, range(block, block + 1), *rest)
            if name.startswith(only):
                counts.append(build.counter("mma_count") - before)

    with (
        emulate(processors=processors) as machine,
        mock.patch.object(build, "launch", one_by_one),
    ):
        check(
            Target("emulated", "cupy", machine.put, np.asarray), *arguments, **options
        )
    return [count for count in counts if count]
