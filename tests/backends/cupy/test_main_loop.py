"""The instruction counter, on a listing short enough to count by eye."""

import pytest

from tests.backends.cupy.main_loop import Work, integer_and_move, interior_step

LOOP = [
    "MOV R0, RZ",  # 0x0, before the loop
    "@P0 BRA 0x90",  # 0x10: The last step copies nothing.
    "@!P1 BRA P2, 0x60",
    "IMAD.WIDE R2, R0, 0x10, R4",
    "LDGSTS.E.128 [R1], [R2.64]",
    "BRA 0x90",
    "ISETP.GE.AND P3, PT, R0, R7, PT",  # 0x60: A ragged tile takes longer.
    "IMAD.WIDE R2, R0, 0x10, R4",
    "BRA 0x40",
    "HMMA.16816.F32 R8, R12, R16, R8",  # 0x90
    "@P4 BRA 0xc0",
    "SEL R8, R8, R9, P5",  # for an edge
    "MUFU.EX2 R8, R8",  # 0xc0
    "@P5 ULDC UR4, c[0x0][0x210]",
    "@P6 BRA 0x10",
    "EXIT",
]


def test_a_step_is_the_shortest_round_with_all_the_work():
    path = interior_step(LOOP, Work(products=1, copies=1, exponentials=1))
    assert path == [LOOP[i] for i in (9, 10, 12, 13, 14, 1, 2, 3, 4, 5)]
    assert integer_and_move(path) == {"IMAD": 1, "ULDC": 1}


def test_work_that_no_round_does_is_refused():
    with pytest.raises(LookupError, match="no loop"):
        interior_step(LOOP, Work(products=1, copies=2, exponentials=1))
