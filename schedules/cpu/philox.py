"""Philox for the lanes of a tile, with each block computed once for its four positions.

A block takes two 64-bit lanes, whose low halves are the two words that a round multiplies. So a
vector of blocks yields a whole vector of words, and a round is a widening multiply, a shuffle
within 128 bits, and a three-way xor.
"""

from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from te_ops._frontend.philox import KEY_STEPS, MULTIPLIERS, ROUNDS, WORDS
from te_ops._ir.expr import Node
from te_ops._ir.index import Index
from te_ops._symbolic.size import are_constant
from te_ops.schedules.builder import integer, integers, shuffle, typed
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.tiles import Lanes

_LOW_HALF = 2**32 - 1


def suits(random: Node, tile: Sequence[Lanes]) -> bool:
    """Whether it is known which blocks the lanes need, and those are no more than one each."""
    *operands, position = random.args
    lanes, index = tile[0], position.index
    if position.op != "index" or any(node.axes.intersection(lanes.axes) for node in operands):
        return False
    if lanes.divides(index) or not are_constant(*map(index.coefficient, lanes.axes)):
        return False
    offsets = [offset for vector in tile for offset in vector.offsets(index) if offset is not None]
    distinct = len(set(offsets))
    return distinct > 1 and len(_blocks(index.substitute(lanes.origin), offsets)) <= distinct


def draw(
    builder: Builder, seed: Any, stream: Any, index: Index, tile: Sequence[Lanes]
) -> list[Any]:
    """For each vector, the uint32 words at its lanes' positions. Seed and stream are scalars."""
    start = index.substitute(tile[0].origin)
    vectors = [lanes.offsets(index) for lanes in tile]
    blocks = _blocks(start, [o for offsets in vectors for o in offsets if o is not None])
    first = builder.bind(builder.index(start))
    counters = tirx.Add(
        shuffle([tirx.RShift(first, integer(2)), stream], [0, 1] * len(blocks)),
        integers(tuple(step for block in blocks for step in (block, 0)), "int64"),
    )
    halves = _rounds(builder, tirx.Cast("uint64", seed), counters, len(blocks))

    def lane_of(position: int) -> int:
        block, word = divmod(position, WORDS)
        pair = 2 * blocks.index(block) + (word // 2 ^ _is_swapped(ROUNDS + word % 2))
        return word % 2 * WORDS * len(blocks) + 2 * pair

    def words(offsets: Sequence[int | None]) -> Any:
        result = None
        for phase in _phases(start):
            picked = shuffle(halves, [0 if o is None else lane_of(phase + o) for o in offsets])
            is_it = tirx.EQ(tirx.BitwiseAnd(first, integer(WORDS - 1)), integer(phase))
            result = picked if result is None else tirx.Select(is_it, picked, result)
        return builder.bind(result)

    return [*map(words, vectors)]


def _phases(start: Index) -> Sequence[int]:
    """The places in its block at which a tile may start."""
    _, rest = start.split(WORDS)
    return [rest.constant] if rest.is_constant else range(WORDS)


def _blocks(start: Index, offsets: Sequence[int]) -> list[int]:
    """Those that the lanes may need, counted from the block in which the tile starts."""
    return sorted({(phase + offset) // WORDS for phase in _phases(start) for offset in offsets})


def _is_swapped(count: int) -> bool:
    """Whether a block's second lane holds its first word, after so many rounds.

    A round crosses the low halves of its products over to the other lane, for the next round's xor.
    If the lanes trade places every other round, those halves are already where they are needed.
    """
    return count % 4 >= 2


def _rounds(builder: Builder, seed: Any, counters: Any, blocks: int) -> list[Any]:
    """Words 0 and 2 of each block, and words 1 and 3, in the even lanes of two uint32 vectors."""
    wide, narrow = typed("uint64", 2 * blocks), typed("uint32", 4 * blocks)

    def number(value: int) -> Any:
        return integer(value, "uint64")

    def pairs(values: Sequence[Any], count: int) -> Any:
        return shuffle(values, ([1, 0] if _is_swapped(count) else [0, 1]) * blocks)

    def viewed(value: Any, dtype: str) -> Any:
        return ir.Call("tirx.reinterpret", [value], ret_ty=dtype)

    key = tirx.BitwiseAnd(seed, number(_LOW_HALF)), tirx.RShift(seed, number(32))
    even = builder.bind(tirx.Cast(wide, counters))
    odd = tirx.RShift(even, tirx.Broadcast(number(32), 2 * blocks))
    for count in range(ROUNDS):
        low = tirx.BitwiseAnd(even, tirx.Broadcast(number(_LOW_HALF), 2 * blocks))
        product = builder.bind(tirx.Mul(low, pairs([*map(number, MULTIPLIERS)], count)))
        # The high halves come down, and cross over unless the lanes are about to trade places.
        flip = 3 if _is_swapped(count) == _is_swapped(count + 1) else 1
        high = shuffle([viewed(product, narrow)], [lane ^ flip for lane in range(4 * blocks)])
        keys = [tirx.Add(k, number(count * step)) for k, step in zip(key, KEY_STEPS, strict=True)]
        mixed = tirx.BitwiseXor(odd, pairs(keys, count + 1))
        even, odd = builder.bind(tirx.BitwiseXor(viewed(high, wide), mixed)), product
    return [viewed(even, narrow), viewed(odd, narrow)]
