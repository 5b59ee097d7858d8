"""Check the kernels on 64-bit Arm, bfmmla among them. ``make test-arm`` runs this."""

import sys

from portakern_numba.target import TARGET
from tests.backends.numba import numerics, pairs, sweep


def check(dtype):
    assert (TARGET.registers.name, TARGET.pair_product) == ("neon", "bfmmla"), TARGET
    if dtype in numerics.HALVES:
        numerics.check_widening(dtype)
        numerics.check_rounding(dtype)
    else:
        numerics.check_exp(dtype)
        numerics.check_tanh(dtype)
    for check_pairs in pairs.CHECKS if dtype == "bfloat16" else ():
        check_pairs()
    print(sweep.run([dtype], ["end"]), dtype, "calls passed", flush=True)


if __name__ == "__main__":
    check(sys.argv[1])
