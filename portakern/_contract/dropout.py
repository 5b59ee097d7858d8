"""Which weights dropout keeps. Users rely on this pattern, so it never changes.

The generator is Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as
1, 2, 3", SC 2011). Its key is the seed, low word first. For key ``j`` of query ``i``,
in the user's coordinates, its counter is ``(j // 8, i, q_head, batch_row)``, each
modulo ``2**32``. The four words that it gives are eight *draws* of 16 bits, low half
first. The weight is kept if draw ``j % 8`` is at least the `threshold`.
"""

ROUNDS = 10
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57  # of the counter's words 0 and 2
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
DRAWS = 8


def threshold(dropout: float) -> int:
    return min(round(dropout * 2**16), 2**16 - 1)
