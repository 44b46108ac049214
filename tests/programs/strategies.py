"""Draws programs. Every draw shrinks towards a short program on small float32 arrays."""

import math
from itertools import zip_longest

import numpy as np
from hypothesis import strategies as st

from te_ops._dtypes import ARITHMETIC
from tests.programs import bits, composites, moves, noise, scans, scatters, syntax
from tests.programs.operations import OPERATIONS
from tests.programs.program import FILLS, Input, Program, in_numpy
from tests.programs.ranges import Range

EXTENTS = (2, 3, 1, 4, 5, 7, 8, 12, 13, 16, 17, 24, 31, 32, 49, 64, 67, 96, 131, 256, 1031)
DTYPES = (*["float32"] * 7, *["float16", "bfloat16", "float64"] * 2, "int32", *ARITHMETIC)
_MAX_RANK = 6
_MOVES = tuple(
    move
    for kind in (moves, syntax, composites, bits, noise, scans, scatters)
    for move in kind.MOVES
)


class Draft:
    """A program so far. A value is known by its number, and by a range of its shape and dtype."""

    def __init__(self, draw, most, differentiable):
        self.draw, self.most, self.differentiable = draw, most, differentiable
        self.steps, self.values = [], []
        self.fill = "normal" if differentiable else self.pick(FILLS)

    def pick(self, options):
        return self.draw(st.sampled_from(options))

    def number(self, low, high):
        return self.draw(st.integers(low, high))

    def one_in(self, count):
        return self.pick(range(count)) == count - 1

    def permutation(self, count):
        return tuple(self.draw(st.permutations(range(count))))

    def recent(self, fits=lambda value: True):
        """A value that fits, most often the last; None if there is none."""
        found = [i for i, value in enumerate(self.values) if fits(value)][::-1]
        return (self.pick(found) if self.one_in(3) else found[0]) if found else None

    def input(self, shape, dtype, fill=None):
        orders = [s.order for s in self.steps if isinstance(s, Input) and s.shape == shape]
        if orders and not self.one_in(3):
            order = orders[0]
        else:
            order = self.permutation(len(shape)) if self.one_in(2) else None
        self.steps.append(Input(shape, dtype, order, fill or self.fill, self.number(0, 999)))
        self.values.append(Range.of(np.zeros(shape, dtype)))
        return len(self.steps) - 1

    def allows(self, name):
        return not self.differentiable or OPERATIONS[name].torch

    def step(self, name, operands, *settings):
        """Raises Misfit if the result would be too large."""
        # A broadcast could exhaust the memory before its size is known.
        extents = zip_longest(*(self.values[i].shape[::-1] for i in operands), (), fillvalue=1)
        if math.prod(map(max, extents)) > 100 * self.most:
            raise moves.Misfit
        result = in_numpy(name, *(self.values[i] for i in operands), *settings)
        if result.low.size > 3 * self.most or len(result.shape) > _MAX_RANK:
            raise moves.Misfit
        self.steps.append((name, operands, *settings))
        self.values.append(Range.of(np.zeros(result.shape, result.dtype)))
        return len(self.steps) - 1


def _shape(draft):
    """One in four is stretched along some axis until it is nearly as large as allowed."""
    shape = []
    for _ in range(draft.pick((2, 1, 3, 4, 2, 3, 4, 2, 3, 5, 0))):
        shape.append(draft.pick([n for n in EXTENTS if n * math.prod(shape) <= draft.most]))
    if shape and (draft.most > 100_000 or draft.one_in(4)):
        shape[draft.number(0, len(shape) - 1)] *= draft.most // math.prod(shape)
    elif shape and draft.one_in(15):
        shape[draft.number(0, len(shape) - 1)] = 0
    return tuple(shape)


@st.composite
def programs(draw, sizes, *, differentiable=False):
    """`sizes` are limits on the first input's elements, one of which is drawn."""
    draft = Draft(draw, draw(st.sampled_from(sizes)), differentiable)
    draft.input(_shape(draft), draft.pick(("float64", "float32") if differentiable else DTYPES))
    for _ in range(draft.pick((1, 2, 3, 4, 5, 6, 7, 8, 10, 12))):
        count = len(draft.steps)
        try:
            draft.pick(_MOVES)(draft, draft.recent(moves.is_material(draft)))
        except moves.Misfit:
            del draft.steps[count:], draft.values[count:]
    used = {i for step in draft.steps if not isinstance(step, Input) for i in step[1]}
    results = [i for i in range(len(draft.steps)) if i not in used]
    results += draw(st.lists(st.sampled_from(range(len(draft.steps))), max_size=2))
    return Program(draft.steps, results)


def configurations(options):
    """Changes for a whole kernel and for its groups: none, or the one, or both."""
    changes = st.fixed_dictionaries({name: st.sampled_from(v) for name, v in options.items()})
    groups = st.lists(changes, min_size=1, max_size=3)
    return st.just(({}, [])) | st.tuples(changes, st.just([])) | st.tuples(changes, groups)
