"""Count the instructions that a warp issues for one interior tile, from SASS.

A main loop also holds code for edge tiles, strided rows and the like. What counts is
the shortest way round it that does a whole step's work, as the tiling gives it. To
print the counts::

    PYTHONPATH=.:backends python -m tests.backends.cupy.main_loop
"""

import re
from collections import Counter
from typing import NamedTuple

import ml_dtypes
import numpy as np

import portakern as pk
from tests.backends.cupy import toolkit
from tests.backends.cupy.emulator import GPUS, emulate

HEADS = ((128, ml_dtypes.bfloat16), (64, np.float16))

# Whatever is not listed here counts as an integer or move instruction. So do constant
# loads, predicate logic, the uniform units' work, and HFMA2, which ptxas uses to move.
_FLOAT = "HMMA FADD FMUL FFMA FMNMX FSETP FSEL F2F F2FP MUFU"
_MEMORY = "LDSM LDS STS LDG STG LDGSTS SHFL"
_CONTROL = "BRA BSSY BSYNC WARPSYNC VOTE VOTEU BAR DEPBAR LDGDEPBAR NOP"
_OTHERS = frozenset(f"{_FLOAT} {_MEMORY} {_CONTROL}".split())

_INSTRUCTION_BYTES = 16


class Work(NamedTuple):
    """A thread's instructions of three kinds."""

    products: int
    copies: int
    exponentials: int

    def after(self, text):
        kinds = "HMMA", "LDGSTS", "MUFU.EX2"
        return Work(*(n + (kind in text) for n, kind in zip(self, kinds, strict=True)))


def work_of_a_step(name):
    """Work it out from the name of a tensor-core kernel's instance."""
    function, *sizes = re.match(r"(\w+)<Tiling<\w+" + r", (\d+)" * 6, name).groups()
    warps, rows, step, width, value_width, cuts = map(int, sizes)
    both = width + value_width
    columns, row_stats = {
        "attention": (both, 0),
        "attention_dq": (both + width // cuts, 0),
        "attention_dkdv": (both + both // cuts, 1),
    }[function]
    copies = -(-step * 8 // (32 * warps)) * both // 64 + row_stats
    return Work(rows * step * columns // (16 * 8 * 16), copies, rows * step // 32)


def mnemonic(text):
    return re.match(r"(?:@\S+ +)?(\w+)", text)[1]


def _successors(code, i):
    name, conditional = mnemonic(code[i]), code[i].startswith("@")
    if name == "BRA":
        target = int(code[i].split()[-1], 16) // _INSTRUCTION_BYTES
        return [target, i + 1] if conditional or "," in code[i] else [target]
    return [] if name in ("EXIT", "RET") and not conditional else [i + 1]


def _shortest_round(code, head, work):
    """Search breadth first, through pairs of an instruction and the work before it."""
    start, goal = (head, Work(0, 0, 0)), (head, work)
    came_from, queue = {start: None}, [start]
    for state in queue:
        i, done = state
        done = done.after(code[i])
        for following in _successors(code, i):
            reached = following, done
            if reached not in came_from and all(map(int.__le__, done, work)):
                came_from[reached] = state
                queue.append(reached)
        if goal in came_from:
            path = [came_from[goal]]
            while path[-1] != start:
                path.append(came_from[path[-1]])
            return [code[i] for i, _ in reversed(path)]
    return None


def interior_step(code, work):
    """List the instructions of the shortest cycle that does exactly `work`."""
    products = (i for i, text in enumerate(code) if mnemonic(text) == "HMMA")
    path = _shortest_round(code, next(products), work)
    if path is None:
        raise LookupError(f"no loop through the first product does {work}")
    return path


def integer_and_move(path):
    return Counter(name for name in map(mnemonic, path) if name not in _OTHERS)


def plain_launches(dim, dtype):
    """Return the forward, dq and dk/dv launches of a large call on an H100."""
    with emulate("H100", processors=None) as machine:
        machine.dry = True
        q, k = (machine.untouched((2, n, 4096, dim), dtype) for n in (16, 4))
        out, lse = pk.attention(q, k, k, return_lse=True, backend="cupy")
        pk.attention_backward(out, q, k, k, out, lse, backend="cupy")
    return [launch for launch in machine.launches if "Tiling" in launch.name]


def main():
    for dim, dtype in HEADS:
        for launch in plain_launches(dim, dtype):
            capability = GPUS["H100"].capability
            cubin = toolkit.compile_cubin(launch.source, launch.name, capability)
            path = interior_step(cubin.instructions(), work_of_a_step(launch.name))
            count = integer_and_move(path).total()
            print(f"{count} of {len(path)}, {count / len(path):.1%}: {launch.name}")


if __name__ == "__main__":
    main()
