"""Time paged, 8-bit and packed calls, and merging, beside their yardsticks."""

from functools import partial

from benches import duels
from benches.sections import workloads

run = partial(workloads.run, listed=duels.SERVING)
