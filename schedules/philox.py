"""Lowers a `random` node to integer arithmetic, an element at a time."""

from collections.abc import Iterator, Sequence
from functools import partial

from te_ops._frontend import philox
from te_ops._ir.expr import Node, cast, const, index_value, select
from te_ops._ir.index import Axis
from te_ops._ir.nest import Nest


def uniform(seed: Node, stream: Node, position: Node) -> Node:
    """Where the index shows which word it takes, neighbours share the nodes of their block."""
    block, place = position >> 2, position & 3
    if position.op == "index" and (parts := position.index.split(philox.WORDS))[1].is_constant:
        block, place = map(index_value, parts)
    seed, stream, block = (cast(operand, "uint64") for operand in (seed, stream, block))
    words = philox.words(seed, stream, block, partial(const, dtype="uint64"), cast)
    if place.op == "const":
        return to_float(words[place.attr])
    word = words[0]
    for other in range(1, philox.WORDS):
        word = select(cast(place, "uint32").equals(other), words[other], word)
    return to_float(word)


def to_float(word: Node) -> Node:
    """A uint32's high bits as a number in [0, 1). Both steps are exact."""
    high_bits = cast(word >> (32 - philox.PRECISION), "int32")
    return cast(high_bits, "float32") * 2.0**-philox.PRECISION


def slow_draws(nest: Nest, directions: Sequence[Axis]) -> Iterator[str]:
    """A `slow:` line for each draw whose positions are consecutive along none of these axes."""
    for position in (node.args[2] for node in nest.nodes if node.op == "random"):
        is_consecutive = any(position.index.coefficient(axis) in (1, -1) for axis in directions)
        if position.axes.intersection(directions) and not is_consecutive:
            yield "random numbers are drawn out of their C order, which is four times the work"
