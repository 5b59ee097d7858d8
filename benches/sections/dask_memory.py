"""Causal attention over keys and values that outgrow the memory of Dask's workers.

A worker that passed its limit would be killed, which fails the run. The same call then
runs on whole arrays in this process. It needs Linux.
"""

# mypy: allow-untyped-calls

import argparse
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster
from numpy.typing import NDArray

import portakern as pk

Floats = NDArray[np.float32]

MIB = 2**20
WORKERS, WORKER_LIMIT = 2, 512 * MIB
DIM = 128
TOLERANCE = 1e-5


class Case(NamedTuple):
    """Sizes are ``(heads, tokens)``."""

    q: tuple[int, int]
    q_chunks: tuple[int, int]
    kv: tuple[int, int]
    kv_chunks: tuple[int, int]
    spills: bool = False


CASES = {
    "long-cache": Case((8, 128), (8, 64), (2, 2**20), (1, 16384)),
    "self": Case((512, 2048), (8, 1024), (512, 2048), (8, 1024)),
    "self-whole-heads": Case((256, 2560), (256, 128), (256, 2560), (256, 128), True),
}


class Run(NamedTuple):
    rows: Floats  # the last of each chunk of queries, as all might not fit a worker
    seconds: float
    peaks: list[int]  # of each process's resident memory


def draw(seed: int, shape: tuple[int, ...], block_id: tuple[int, ...]) -> Floats:
    return np.random.default_rng((seed, *block_id)).standard_normal(shape, np.float32)


def lazy_normal(seed: int, size: tuple[int, int], chunk: tuple[int, int]) -> da.Array:
    chunks = da.core.normalize_chunks((*chunk, DIM), (*size, DIM))
    meta = np.empty((0, 0, 0), np.float32)
    array: da.Array = da.map_blocks(draw, seed, (*chunk, DIM), chunks=chunks, meta=meta)
    return array


def peak_memory() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def warm_up() -> None:
    """Load the kernel, and so leave it compiled for the processes that follow."""
    x = np.zeros((2, 128, DIM), np.float32)
    pk.attention(x, x, x, backend="numba")


def on_cluster(qkv: list[da.Array], kept: slice, spills: bool) -> Run:
    no_spilling = {
        f"distributed.worker.memory.{stage}": False
        for stage in ("target", "spill", "pause")
    }
    with (
        dask.config.set({} if spills else no_spilling),
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            memory_limit=WORKER_LIMIT,
            host="127.0.0.1",
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        client.run(warm_up)
        processes = client.run(os.getpid)
        start = time.perf_counter()
        out = pk.attention(*qkv, causal=True, backend="numba")
        rows = out[:, kept].compute()
        seconds = time.perf_counter() - start
        if client.run(os.getpid) != processes:
            raise SystemExit("a worker passed its memory limit and was restarted")
        return Run(rows, seconds, list(client.run(peak_memory).values()))


def in_one_process(qkv: list[da.Array], kept: slice) -> tuple[Run, Floats]:
    """Time the call on whole arrays. Also give its kept rows in float64."""
    pk.set_num_threads(WORKERS)
    start = time.perf_counter()
    q, k, v = (np.empty(x.shape, x.dtype) for x in qkv)
    da.store(qkv, [q, k, v], lock=False, num_workers=WORKERS)
    out = pk.attention(q, k, v, causal=True, backend="numba")
    run = Run(out[:, kept], time.perf_counter() - start, [peak_memory()])
    return run, exact_rows(q, k, v, kept)


def exact_rows(q: Floats, k: Floats, v: Floats, kept: slice) -> Floats:
    keys = np.arange(k.shape[1])
    hidden = keys > keys[-q.shape[1] :][kept, None]
    groups = np.split(q[:, kept].astype(np.float64), len(k))
    heads = []
    for rows, head_k, head_v in zip(groups, k, v, strict=True):
        scores = np.where(hidden, -np.inf, rows @ head_k.T / np.sqrt(DIM))
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        heads.append(weights @ head_v / weights.sum(axis=-1, keepdims=True))
    return np.concatenate(heads)


def worst_row_error(result: Floats, expected: Floats) -> float:
    errors = np.linalg.norm(result - expected, axis=-1)
    return float(np.max(errors / np.linalg.norm(expected, axis=-1)))


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benches.sections.dask_memory", description=__doc__
    )
    parser.add_argument("case", choices=CASES, nargs="?", default="long-cache")
    case = CASES[parser.parse_args().case]

    q = lazy_normal(0, case.q, case.q_chunks)
    k, v = (lazy_normal(seed, case.kv, case.kv_chunks) for seed in (1, 2))
    kept = slice(case.q_chunks[1] - 1, None, case.q_chunks[1])
    size = k.nbytes + v.nbytes
    print(f"{case}, dim {DIM}, float32")
    print(f"K and V: {size // MIB} MiB, {size / WORKER_LIMIT} times a worker's limit")

    warm_up()
    spread = on_cluster([q, k, v], kept, case.spills)
    whole, exact = in_one_process([q, k, v], kept)
    for name, run in ((f"{WORKERS} workers", spread), ("one process", whole)):
        error = worst_row_error(run.rows, exact)
        if not error <= TOLERANCE:
            raise SystemExit(f"{name}: a row is off by {error:.1e}")
        peaks = " and ".join(f"{peak / MIB:.0f}" for peak in run.peaks)
        print(f"{name}: {run.seconds:.1f} s, peak {peaks} MiB, error {error:.1e}")
    print(
        f"a worker takes {max(spread.peaks) / whole.peaks[0]:.2f} times the memory, "
        f"and the cluster {spread.seconds / whole.seconds:.2f} times the time"
    )


if __name__ == "__main__":
    main()
