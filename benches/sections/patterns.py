"""Time attention on grids, among points and in blocks, beside their yardsticks."""

from functools import partial

from benches import duels
from benches.sections import workloads

run = partial(workloads.run, listed=duels.PATTERNS)
