"""Divide a kernel's tasks and results between the cores.

Each core's program is compiled apart, and the two are then linked. So that they agree
about the results, each has a name, is allocated before the programs differ, and is
stored to by both.
"""

from collections.abc import Iterable, Sequence
from itertools import product as each
from math import prod
from typing import Generic, TypeVar

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.tiles import (
    BANK,
    PARTITIONS,
    DType,
    Tensor,
    blocks,
    full,
    length,
)

CORES = 2  # the most that run a kernel

Task = TypeVar("Task")


class Work(Generic[Task]):
    """Independent tasks, and the results to each of which they all store.

    Results have four axes. If a core has no task, they get a fifth in front: it stores
    at index 1, and the launch keeps index 0.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        every, cores = list(tasks), nl.num_programs(axes=0)
        self.own = every[nl.program_id(axis=0) :: cores]
        self._spare = len(every) < cores
        self._results: list[Tensor] = []

    def result(
        self, name: str, shape: Sequence[int], dtype: DType = nl.float32
    ) -> Tensor:
        shape = (CORES, *shape) if self._spare else tuple(shape)
        result = nl.ndarray(shape, dtype, buffer=nl.shared_hbm, name=name)
        self._results.append(result)
        return result[0] if self._spare else result

    def finish(self) -> tuple[Tensor, ...]:
        """Give what the kernel returns."""
        if not self.own:
            for result in self._results:
                _clear(result[1])
        return tuple(self._results)


def _clear(spare: Tensor) -> None:
    rows, columns = prod(spare.shape[:-1]), spare.shape[-1]
    spare = spare.reshape((rows, columns))
    zero = 0 if spare.dtype == nl.int32 else 0.0
    zeros = full((min(rows, PARTITIONS), min(columns, BANK)), zero, spare.dtype)
    for down, across in each(blocks(rows, PARTITIONS), blocks(columns, BANK)):
        nisa.dma_copy(
            dst=spare[down, across], src=zeros[: length(down), : length(across)]
        )
