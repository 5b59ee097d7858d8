"""Check the kernels on 64-bit Arm, bfmmla among them. ``make test-arm`` runs this."""

from portakern_numba.target import TARGET
from tests.backends.numba import numerics, pairs, sweep


def main():
    assert (TARGET.registers.name, TARGET.pair_product) == ("neon", "bfmmla"), TARGET
    for dtype in numerics.HALVES:
        numerics.check_widening(dtype)
        numerics.check_rounding(dtype)
    print("conversions passed", flush=True)
    for check in pairs.CHECKS:
        check()
        print(check.__name__, "passed", flush=True)
    for dtype in ("bfloat16", "float32"):
        print(sweep.run([dtype], ["end"]), dtype, "calls passed", flush=True)
    numerics.check_exp("float32")
    numerics.check_tanh("float32")
    print("exp and tanh passed")


if __name__ == "__main__":
    main()
