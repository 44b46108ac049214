"""Lets a drawn program follow its first input's shape, and draws other shapes for it."""

import math
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
from hypothesis import strategies as st

from tests.programs.program import Formula, Input, Program, in_numpy, resolved
from tests.programs.ranges import Range
from tests.programs.strategies import EXTENTS

_LENGTHS = (1, 1, 2, 6, 9, 15, 33, 63, 65, 127, 129, 257, 513, 4099, *EXTENTS)


@dataclass(frozen=True)
class Resizable:
    program: Program
    #: Of the first input. The kernel is compiled for the first that the program can take.
    shapes: list
    #: Whether axes that are always equal have names of their own, for the compiler to equate.
    apart: bool = False
    #: Whether the schedule is for the first shape itself, and not for a direct call's hints.
    exact_hints: bool = False


def resized(program, shape, most=math.inf):
    """The program for that first input, or None if a value would have over `most` elements.

    Raises what NumPy does if the program cannot take the shape.
    """
    steps, values = [], []
    for step in [program.steps[0]._replace(shape=shape), *program.steps[1:]]:
        if isinstance(step, Input):
            steps.append(step._replace(shape=resolved(step.shape, values)))
            value = steps[-1]
        else:
            name, numbers, *settings = step
            operands = [values[i] for i in numbers]
            if _foreseen(name, operands, settings) > most:
                return None
            steps.append(step)
            value = in_numpy(name, *operands, *resolved(settings, values))
        if math.prod(value.shape) > most:
            return None
        values.append(Range.of(np.zeros(value.shape, value.dtype)))
    return replace(program, steps=steps)


def _foreseen(name, operands, settings):
    """About how many elements a step makes. A broadcast or a gather may exhaust the memory."""
    if name == "take":
        x, indices = operands
        return x.low.size // max(1, x.shape[settings[0]]) * indices.low.size
    if name in ("gather", "scatter_add"):
        return operands[0].low.size * operands[-1].shape[settings[0]]
    return math.prod(map(max, zip_longest(*(x.shape[::-1] for x in operands), (), fillvalue=1)))


def following(program):
    """The same program, with formulas for the numbers that were drawn from its values' shapes."""
    zeros = [Range.of(np.zeros_like(array)) for array in program.inputs()]
    shapes = [value.shape for value in program.values(zeros, in_numpy)]
    steps = [_following(step, shapes[:i]) for i, step in enumerate(program.steps)]
    return replace(program, steps=steps)


def _following(step, shapes):
    match step:
        case Input(shape):
            for x in reversed(range(len(shapes))):
                pairs = zip(shape[::-1], shapes[x][::-1], strict=False)
                if len(shape) <= len(shapes[x]) and all(n in (1, theirs) for n, theirs in pairs):
                    return step._replace(shape=_like(shape, x, shapes[x]))
        case "broadcast_to", [x], shape:
            return "broadcast_to", [x], _like(shape, x, shapes[x])
        case "reshape", [x], shape if 0 not in shape:
            return "reshape", [x], _reshaped(shape, x, shapes[x])
        case "slice", [x], axis, start, stop, stride:
            far = Formula(f"s[{x}][{axis}] - {shapes[x][axis] - max(start, stop)}")
            return "slice", [x], axis, *((start, far) if stride > 0 else (far, stop)), stride
    return step


def _like(shape, x, own):
    def extent(axis):
        is_shared = -axis <= len(own) and shape[axis] == own[axis] != 1
        return Formula(f"s[{x}][{axis}]") if is_shared else shape[axis]

    return tuple(map(extent, range(-len(shape), 0)))


def _reshaped(shape, x, own):
    """An extent that the operand has too follows it, and the longest takes what is left."""
    longest, free = shape.index(max(shape)), {n: axis for axis, n in enumerate(own) if n != 1}
    kept = [
        Formula(f"s[{x}][{free.pop(n)}]") if n in free else n
        for n in shape[:longest] + shape[longest + 1 :]
    ]
    divisor = " * ".join(["1", *(str(getattr(n, "text", n)) for n in kept)])
    return (*kept[:longest], Formula(f"prod(s[{x}]) // ({divisor})"), *kept[longest:])


@st.composite
def resizables(draw, programs, most):
    """Of the other shapes, some have nearly `most` elements."""
    program = draw(programs.filter(lambda program: any(program.steps[0].shape)))
    first = program.steps[0].shape
    axes = [axis for axis, n in enumerate(first) if n]
    if not draw(st.booleans()):
        axes = draw(st.lists(st.sampled_from(axes), min_size=1, unique=True))
    # One draw for all the shapes, since Hypothesis would make most of them equal.
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    shapes = [first, *(_other_shape(rng, first, axes, most) for _ in range(8))]
    start = draw(st.sampled_from((0, 0, 0, 1)))
    shapes = [*dict.fromkeys(shapes[start:] + shapes[:start])]
    return Resizable(following(program), shapes, draw(st.booleans()), draw(st.booleans()))


def _other_shape(rng, first, axes, most):
    """A multiple of the first length suits any reshape that was drawn for it."""
    shape = [1 if axis in axes else n for axis, n in enumerate(first)]
    for axis in rng.permutation(axes):
        room, n = max(1, most // max(1, math.prod(shape))), first[axis]
        longest = int(rng.integers(room // 2, room) + 1)
        kinds = [_LENGTHS, _LENGTHS, [n, 2 * n, 3 * n, n + 1], [longest, longest // n * n]]
        fitting = [length for length in kinds[rng.integers(4)] if 0 < length <= room]
        shape[axis] = int(rng.choice(fitting or [1]))
    return tuple(shape)
