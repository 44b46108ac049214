import itertools

import numpy as np
import pytest

from te_ops._ir.index import Axis, Index, flatten, make_axes

AXES = make_axes([4, 6, 5])
POINTS = [dict(zip(AXES, p, strict=True)) for p in itertools.product(range(4), range(6), range(5))]


def random_index(rng, depth):
    """An index, and its values at every point by Python's own arithmetic."""
    if depth == 0:
        axis = AXES[rng.integers(3)]
        return Index.of(axis), np.array([point[axis] for point in POINTS])
    (a, values), n = random_index(rng, depth - 1), int(rng.choice([-6, -1, 2, 3, 4, 5, 6, 12, 30]))
    match rng.integers(6):
        case 0:
            return a * n, values * n
        case 1:
            return a + n, values + n
        case 2:
            return a // n, values // n
        case 3:
            return a % n, values % n
    b, others = random_index(rng, depth - 1)
    return a * n + b, values * n + others


def test_simplified_indices_keep_their_values_and_bounds():
    rng = np.random.default_rng(0)
    for _ in range(300):
        index, values = random_index(rng, 4)
        assert [index.at(point) for point in POINTS] == values.tolist()
        assert index.bounds[0] <= values.min() and values.max() <= index.bounds[1]
        fact, holds = random_index(rng, 1)
        if (holds >= 0).any():
            assert index.lower_bound([fact]) <= values[holds >= 0].min()


def test_the_halves_of_a_reshape_cancel():
    i = Index.of(Axis(0, 120))
    assert i // 30 * 30 + i // 5 % 6 * 5 + i % 5 == i


@pytest.mark.parametrize(("divisor", "axes"), [(5, AXES[:2]), (30, AXES[:1])])
def test_a_quotient_at_an_axis_boundary_is_the_outer_axes(divisor, axes):
    assert flatten(AXES) // divisor == flatten(axes)
