"""Philox4x32-10, of Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011).

The key is the seed. The counter is a block's number and then the stream, each low word first.
A block's four words go to four positions in a row, and the high 24 bits of a word make a float32.
"""

from collections.abc import Callable
from typing import Any

ROUNDS = 10
WORDS = 4
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
LOW_HALF = 2**32 - 1
#: The bits of a word that a float32 takes.
PRECISION = 24


def words(
    seed: Any,
    stream: Any,
    block: Any,
    number: Callable[[int], Any],
    shared: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """A block's words, as expressions of TVM's or of ours. All values are uint64s.

    A word is the low half of one, so nothing overflows. `shared` sees each value with two uses.
    """
    half, low = number(32), number(LOW_HALF)
    key = seed & low, seed >> half
    state = [block, block >> half, stream, stream >> half]
    for count in range(ROUNDS):
        a, b = (shared((x & low) * number(m)) for x, m in zip(state[::2], MULTIPLIERS, strict=True))
        first, second = (k + number(count * step) for k, step in zip(key, KEY_STEPS, strict=True))
        state = [(b >> half) ^ state[1] ^ first, b, (a >> half) ^ state[3] ^ second, a]
    return state
