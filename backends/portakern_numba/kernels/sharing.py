"""Share a launch's tasks among threads, without the GIL.

A launch's *leader* posts its block of words in a free entry of the *board*, and
claims tasks from the block's counter. Helpers watch the board, and claim from the
same counter. Nobody waits for a helper that has not arrived. Waking one takes as
long as a small call, so each keeps watching for a moment after its last task.
"""

from portakern_numba.jobs import (
    BOARD_WORDS,
    CANCELLED,
    ENTRY_WORDS,
    IDLE,
    LEADING,
    NEXT_TASK,
    RUN_TASK,
    SCRATCH_BYTES,
    SEATS,
    TASKS,
)
from portakern_numba.simd import inline
from portakern_numba.simd.atomics import (
    fetch_and_add,
    pause,
    read,
    write,
    write_if_zero,
    yield_cpu,
)
from portakern_numba.simd.float_mode import enter_default_mode, restore_mode
from portakern_numba.simd.foreign import call_address

__all__ = ["lead", "take_seat", "watch"]

# An entry holds a block's address, and counts the helpers that may be using it.
_FREE, _CLOSING, _VISITORS = 0, 1, 1
_PATIENCE = 10_000  # waits, which take some 0.4 ms
_WAITS_PER_YIELD = 128


def lead(block: int, scratch: int, board: int, helpers: int) -> int:
    """Run a launch. On return, no helper holds any of its addresses."""
    write(block, LEADING, 1)
    write(block, SEATS, helpers)
    entry = ENTRY_WORDS if helpers else BOARD_WORDS
    while entry < BOARD_WORDS and not write_if_zero(board, entry, block):
        entry += ENTRY_WORDS
    _run_tasks(block, scratch)
    if entry < BOARD_WORDS:
        write(board, entry, _CLOSING)
        waited = 0
        while read(board, entry + _VISITORS):
            waited = wait(waited)
        write(board, entry, _FREE)
    write(block, LEADING, 0)
    return 0


def watch(board: int, scratch: int, scratch_bytes: int) -> int:
    """Help until nothing is posted for a while, or return the scratch it lacks."""
    fetch_and_add(board, IDLE, 1)
    waited = lacking = 0
    while waited < _PATIENCE and not lacking:
        for entry in range(ENTRY_WORDS, BOARD_WORDS, ENTRY_WORDS):
            if read(board, entry) <= _CLOSING:
                continue
            fetch_and_add(board, entry + _VISITORS, 1)
            block = read(board, entry)  # Read again: now the leader waits for us.
            if block > _CLOSING and read(block, SEATS) > 0:
                if read(block, SCRATCH_BYTES) > scratch_bytes:
                    lacking = read(block, SCRATCH_BYTES)
                elif fetch_and_add(block, SEATS, -1) > 0:
                    fetch_and_add(board, IDLE, -1)
                    _run_tasks(block, scratch)
                    fetch_and_add(board, IDLE, 1)
                    waited = 0
            fetch_and_add(board, entry + _VISITORS, -1)
        waited = wait(waited)
    fetch_and_add(board, IDLE, -1)
    return lacking


def take_seat(seats: int) -> int:
    """Help as a thread of another library's team, which all call this at once.

    `seats` holds how many are left, the block, and then each one's scratch.
    """
    seat = fetch_and_add(seats, 0, -1)
    if seat > 0:
        _run_tasks(read(seats, 1), read(seats, 1 + seat))
    return 0


@inline
def wait(waited: int) -> int:
    """Yield only now and then: a system call is long beside a small task."""
    if (waited + 1) % _WAITS_PER_YIELD:
        pause()
    else:
        yield_cpu()
    return waited + 1


@inline
def _run_tasks(block: int, scratch: int) -> None:
    mode = enter_default_mode()
    while not read(block, CANCELLED):
        task = fetch_and_add(block, NEXT_TASK, 1)
        if task >= read(block, TASKS):
            break
        call_address(read(block, RUN_TASK), block, scratch, task)
    restore_mode(mode)
