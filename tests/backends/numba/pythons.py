"""Call the kernels from many threads at once. ``make test-pythons`` runs this."""

import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

from tests.backends.numba.calls import digest

THREADS, ROUNDS = 6, 5


def main():
    seeds = [*range(THREADS)] * ROUNDS
    with ThreadPoolExecutor(THREADS) as pool:  # Their first calls race too.
        at_once = list(pool.map(digest, seeds))
    assert at_once == [*map(digest, range(THREADS))] * ROUNDS
    is_free = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    assert not (is_free and sys._is_gil_enabled()), "an import has enabled the GIL"
    print(f"{THREADS} threads agree,", "without the GIL" if is_free else "with the GIL")


if __name__ == "__main__":
    main()
