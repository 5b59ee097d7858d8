"""Add up the partial sums of blocks that share a gradient."""

from portakern_cupy.jobs import SumJob, Tensor
from portakern_cupy.runtime.gpu import Kernel
from portakern_cupy.runtime.queue import LaunchQueue, ceil_div

_COLUMNS = 4  # for each thread


def add_splits(
    queue: LaunchQueue,
    parts: Tensor,
    splits: int,
    out: Tensor,
    shape: tuple[int, ...],
    dtype: str,
) -> None:
    """`parts` has `dtype`, and `splits` batch rows for each of `out`'s `shape`."""
    batch, heads, tokens, dim = shape
    threads = batch * heads * tokens * ceil_div(dim, _COLUMNS)
    job = SumJob(parts, out, threads, heads, tokens, dim, splits)
    kernel = Kernel("backward_helpers.cu", f"sum_splits<{dtype}>")
    queue.launch_threads(kernel, threads, job)
