"""Show which back ends can run here, or check their results."""

import argparse
import sys
from collections.abc import Sequence

import portakern
from portakern._contract.backend import DeclinedError
from portakern._contract.dtypes import FLOATS
from portakern._dispatch import MODULES, load
from portakern._selfcheck.runner import check
from portakern._selfcheck.versions import describe_machine


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m portakern", description=__doc__)
    summary = "run every operation against float64, and fill the compile cache"
    checker = parser.add_subparsers(dest="command").add_parser(
        "check", help=summary, description=summary
    )
    checker.add_argument(
        "--backend", choices=MODULES, help="default: all that are available"
    )
    checker.add_argument(
        "--dtype", action="append", choices=FLOATS, help="repeat it for several"
    )
    checker.add_argument(
        "names", nargs="*", metavar="NAME", help="run cases whose name has this text"
    )
    options = parser.parse_args(argv)

    named = getattr(options, "backend", None)
    print(f"portakern {portakern.__version__}")
    available = [name for name in ([named] if named else MODULES) if _report(name)]
    if options.command is None:
        return 0
    print(describe_machine())
    return 0 if available and check(available, options.dtype, options.names) else 1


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
