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
#: The bits of a word that a float32 takes.
PRECISION = 24


def words(
    seed: Any,
    stream: Any,
    block: Any,
    number: Callable[[int], Any],
    cast: Callable[[Any, str], Any],
    shared: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """A block's four uint32s, from three uint64s, as expressions of TVM's or of ours.

    `number` makes a uint64 constant, and `shared` sees each value that is used twice.
    """

    def halves(value: Any) -> tuple[Any, Any]:
        return cast(value, "uint32"), cast(value >> number(32), "uint32")

    def multiply(word: Any, factor: int) -> tuple[Any, Any]:
        return halves(shared(cast(word, "uint64") * number(factor)))

    def key(half: int, count: int) -> Any:
        # In 64 bits, as TVM takes it that no sum overflows.
        return cast(cast(halves(seed)[half], "uint64") + number(count * KEY_STEPS[half]), "uint32")

    state = [*halves(block), *halves(stream)]
    for count in range(ROUNDS):
        (low0, high0), (low1, high1) = map(multiply, state[::2], MULTIPLIERS)
        state = [high1 ^ state[1] ^ key(0, count), low1, high0 ^ state[3] ^ key(1, count), low0]
    return state


def lower(call: Any) -> Any:
    """A call of `markers.RANDOM` as plain arithmetic, for TVM's own compiler."""
    from tvm import tirx  # `words` also serves arrays, where there is no compiler.

    bindings = []

    def shared(value: Any) -> Any:
        bindings.append((tirx.Var("word", value.ty), value))
        return bindings[-1][0]

    def number(value: int) -> Any:
        return tirx.const(value, "uint64")

    def cast(value: Any, dtype: str) -> Any:
        # TVM refuses to cast a constant that is out of range, and its simplifier finds constants.
        return (value & number(2**32 - 1) if dtype == "uint32" else value).astype(dtype)

    def unsigned(value: Any) -> Any:
        return number(value.value % 2**64) if type(value) is tirx.IntImm else value.astype("uint64")

    seed, stream, position = (shared(unsigned(arg)) for arg in call.args)
    word, *others = words(seed, stream, position >> number(2), number, cast, shared)
    for place, other in enumerate(others, 1):
        word = tirx.Select(tirx.EQ(position & number(3), number(place)), other, word)
    high_bits = word >> tirx.const(32 - PRECISION, "uint32")
    result = high_bits.astype("float32") * tirx.const(2.0**-PRECISION, "float32")
    for variable, value in reversed(bindings):
        result = tirx.Let(variable, value, result)
    return result
