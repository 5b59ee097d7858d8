"""``python -m portakern check``: run the built-in cases, and judge the results."""

import importlib
import multiprocessing
import re
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from portakern._contract import get_num_threads
from portakern._contract.backend import DeclinedError
from portakern._contract.dtypes import EIGHT_BITS, FLOATS, Array
from portakern._dispatch import BackendError, FallbackWarning
from portakern._libraries import library_of
from portakern._precompile import OPERATIONS, fill_cache
from portakern._selfcheck.cases import (
    CACHES,
    CASES,
    DROPOUTS,
    EIGHT_BIT_CASES,
    SPARSE,
    Case,
)
from portakern._selfcheck.inputs import SHAPES, Inputs, make_inputs
from portakern._selfcheck.neuron import PROBES

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
_NKI_FLOAT32_TOLERANCE = 3e-4
_UNSUPPORTED = {"nki": {"float64", *DROPOUTS, *SPARSE, *CACHES}}
_REPEATS = 3
_LABELS = "{:21} {:8} {:9}"
_LINE = _LABELS + " {:>8} {:>8} {:>10} {:>12}  {}"
_FRAMES_SHOWN = 4


def check(
    backends: Sequence[str], dtypes: Sequence[str] = (), names: Sequence[str] = ()
) -> bool:
    """Print a table for each back end, and return whether all of them passed.

    If they are given, only these dtypes run, and cases whose name has one of `names`.
    """
    operations = [x for x in CASES if not names or any(name in x for name in names)]
    cases = [
        (operation, shape, dtype)
        for operation, shape, dtype in product(operations, SHAPES, dtypes or FLOATS)
        # That rare mix would double what 8 bits add to the time to compile.
        if not (dtype == "float64" and operation in EIGHT_BIT_CASES)
    ]
    if not cases:
        raise SystemExit(f"no case is selected; they are: {'; '.join(CASES)}")
    passed = True
    # The portable one has nothing to compile, so its results come at once.
    for backend in sorted(backends, key=lambda name: name != "portable"):
        print(f"\nChecking {backend}. First calls may pause to compile.")
        titles = "error", "limit", "time", "plain arrays"
        print(
            _LINE.format("operation", "shape", "dtype", *titles, "").rstrip(),
            flush=True,
        )
        if backend == "numba" and not names:
            _compile_on_all_cores(dtypes or FLOATS)
        verdicts = Counter(_verdicts(backend, cases))
        if backend == "nki" and not names:
            verdicts.update(map(_probe, PROBES))
        counts = (f"{count} {verdict}" for verdict, count in verdicts.items())
        print(f"{backend}: {', '.join(counts)}")
        passed &= verdicts.keys() <= {"ok", "unsupported", "not tried"}
    print("\nPassed." if passed else "\nFAILED.")
    return passed


def _compile_on_all_cores(dtypes: Collection[str]) -> None:
    """The cases compile whatever this leaves out, and report what fails."""
    if get_num_threads() == 1:
        return
    if any(dtype != "float64" for dtype in dtypes):
        dtypes = [*dtypes, *EIGHT_BITS]
    with suppress(DeclinedError, OSError, NotImplementedError, BrokenExecutor):
        for line in fill_cache(OPERATIONS, dtypes):
            if sys.stderr.isatty():  # The next line writes over it.
                print(f"{line:79}", end="\r", file=sys.stderr, flush=True)


def _verdicts(backend: str, cases: list[tuple[str, str, str]]) -> Iterator[str]:
    """A kernel's fault ruins its process's CUDA context, so a new one takes over."""
    heir: ProcessPoolExecutor | None = None
    for labels in cases:
        judge = partial(_guarded, labels, partial(_check_case, backend, *labels))
        verdict = (
            judge() if heir is None else _guarded(labels, heir.submit(judge).result)
        )
        if verdict == "ERROR" and backend == "cupy":
            heir = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        yield verdict


def _probe(name: str) -> str:
    try:
        said = PROBES[name]()
    except RuntimeError as error:
        said = f"ERROR: {error}"
    print(f"{name:41}{said}", flush=True)
    return re.split("[:,]", said)[0]


def _guarded(labels: Sequence[str], judge: Callable[[], str]) -> str:
    try:
        return judge()
    except Exception:  # One case must not hide the others.
        return _report(labels, "ERROR", traceback.format_exc(-_FRAMES_SHOWN).rstrip())


def _check_case(backend: str, operation: str, shape: str, dtype: str) -> str:
    labels = operation, shape, dtype
    case, inputs = CASES[operation], make_inputs(shape, dtype)
    xp = importlib.import_module("cupy" if backend == "cupy" else "numpy")
    ours = partial(case.call, _convert(inputs, xp), backend)
    try:
        with warnings.catch_warnings():
            # A merge names no back end, and is the CPU kernels' to run.
            action: Any = "error" if backend == "numba" else "ignore"
            warnings.simplefilter(action, FallbackWarning)
            results = [library_of("result", x).to_host(x) for x in ours()]
    except (BackendError, FallbackWarning) as reason:
        # A kernel that fails to compile declines too, and that must not pass.
        expected = {operation, dtype} & _UNSUPPORTED.get(backend, set())
        return _report(labels, "unsupported" if expected else "DECLINED", reason)

    error = _error(case, _convert(inputs, np, "float64"), results)
    limit = TOLERANCES[dtype] * case.leniency
    if (backend, dtype) == ("nki", "float32"):
        limit = _NKI_FLOAT32_TOLERANCE * case.leniency
    verdict = "ok" if error <= limit else "MISMATCH"
    times = ["", ""]
    if case.formula:
        plain = partial(case.formula, xp, _convert(inputs, xp, FLOATS[dtype].acc_dtype))
        times[0] = f"{_best_time(ours, xp) * 1e3:.3f} ms"
        with suppress(ImportError, RuntimeError):  # Only the formulas need cuBLAS.
            times[1] = f"{_best_time(plain, xp) * 1e3:.3f} ms"
    errors = f"{error:.1e}", f"{limit:.1e}"
    print(_LINE.format(*labels, *errors, *times, verdict), flush=True)
    return verdict


def _report(labels: Sequence[str], verdict: str, reason: object) -> str:
    print(f"{_LABELS.format(*labels)} {verdict}: {reason}", flush=True)
    return verdict


def _convert(inputs: Inputs, xp: Any, float_dtype: str | None = None) -> Inputs:
    return Inputs._make(
        xp.asarray(
            x if not float_dtype or x.dtype.kind in "ib" else x.astype(float_dtype)
        )
        for x in inputs
    )


def _error(case: Case, exact: Inputs, results: Sequence[Array]) -> float:
    expected = case.formula(np, exact) if case.formula else case.call(exact, "portable")
    pairs = zip(case.comparable(exact, results), expected, strict=True)
    # Unlike Python's max, NumPy's passes a NaN on.
    return float(np.max([row_error(*pair) for pair in pairs]))


def row_error(result: Array, expected: Array) -> float:
    """Return the worst row's error, over its norm or a typical one if that is more."""
    if result.shape != expected.shape:
        return np.inf
    norms = np.linalg.norm(expected, axis=-1)
    misses = np.linalg.norm(result.astype(expected.dtype) - expected, axis=-1)
    return float(np.max(misses / np.maximum(norms, np.sqrt(np.mean(norms**2)))))


def _best_time(call: Callable[[], object], xp: Any) -> float:
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        call()
        if xp is not np:
            xp.cuda.get_current_stream().synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
