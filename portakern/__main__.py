"""Show which back ends can run here, check their results, or compile ahead."""

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor

import portakern
from portakern._contract.backend import DeclinedError
from portakern._contract.dtypes import FLOATS
from portakern._dispatch import MODULES, load
from portakern._precompile import DTYPES, OPERATIONS, fill_cache
from portakern._selfcheck.runner import check
from portakern._selfcheck.versions import describe_machine


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m portakern", description=__doc__)
    summary = "run every operation against float64, and fill the compile cache"
    commands = parser.add_subparsers(dest="command")
    checker = commands.add_parser("check", help=summary, description=summary)
    checker.add_argument(
        "--backend", choices=MODULES, help="default: all that are available"
    )
    checker.add_argument(
        "--dtype", action="append", choices=FLOATS, help="repeat it for several"
    )
    checker.add_argument(
        "names", nargs="*", metavar="NAME", help="run cases whose name has this text"
    )
    summary = "compile the CPU kernels into the cache, on all cores"
    compiler = commands.add_parser("compile", help=summary, description=summary)
    compiler.add_argument(
        "--dtype", action="append", choices=DTYPES, help="repeat it; default: all"
    )
    compiler.add_argument(
        "operations",
        nargs="*",
        type=_operation,
        metavar="OPERATION",
        help=f"default: all of {', '.join(OPERATIONS)}",
    )
    options = parser.parse_args(argv)
    if options.command == "compile":
        return _compile(options.operations or OPERATIONS, options.dtype or DTYPES)

    named = getattr(options, "backend", None)
    print(f"portakern {portakern.__version__}")
    available = [name for name in ([named] if named else MODULES) if _report(name)]
    if options.command is None:
        return 0
    print(describe_machine())
    return 0 if available and check(available, options.dtype, options.names) else 1


def _operation(name: str) -> str:
    # Before Python 3.12, `choices` refuses an empty list.
    if name not in OPERATIONS:
        raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(OPERATIONS)}")
    return name


def _compile(operations: Sequence[str], dtypes: Sequence[str]) -> int:
    try:
        print(f"Compiling for {load('numba').describe()}", flush=True)
        for line in fill_cache(operations, dtypes):
            print(line, flush=True)
    except (DeclinedError, BrokenExecutor) as reason:
        print(f"The numba back end cannot compile: {reason}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. What was compiled is kept.", file=sys.stderr)
        return 130
    print("The cache holds every kernel that was asked for.")
    return 0


def _report(name: str) -> bool:
    """Print a back end's state, and return whether it can run."""
    try:
        print(f"  {name:9} {load(name).describe()}")
    except DeclinedError as reason:
        print(f"  {name:9} unavailable: {reason}")
        return False
    return True


if __name__ == "__main__":
    sys.exit(main())
