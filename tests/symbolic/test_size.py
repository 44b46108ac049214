"""Sizes against Python's own integers."""

import json
import math
import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from te_ops._symbolic import encoding
from te_ops._symbolic import size as sizes
from te_ops._symbolic.assumptions import assuming
from te_ops._symbolic.size import ceil_div, symbol

n, m = symbol("n"), symbol("m")
SYMBOLS = {"n": n, "m": m, "k": symbol("k", 3)}
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "max": (sizes.maximum, max),
    "min": (sizes.minimum, min),
}

leaves = st.sampled_from(list(SYMBOLS)) | st.integers(-6, 9)
divisors = st.sampled_from([*SYMBOLS, 2, 3, 4, 8, -2, ("*", "n", 2), ("-", "k", 1)])
formulas = st.recursive(
    leaves,
    lambda inner: (
        st.tuples(st.sampled_from(["+", "-", "*", "max", "min"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, divisors)
    ),
    max_leaves=6,
)
points = st.fixed_dictionaries({name: st.integers(3 if name == "k" else 1, 12) for name in SYMBOLS})


def compute(formula, values):
    if isinstance(formula, tuple):
        operation = OPERATIONS[formula[0]][values is not SYMBOLS]
        return operation(compute(formula[1], values), compute(formula[2], values))
    return values.get(formula, formula)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(formulas, formulas, points, st.lists(points, min_size=4, max_size=4))
def test_arithmetic_proofs_and_assumptions_agree_with_integers(first, second, example, others):
    a, b = compute(first, SYMBOLS), compute(second, SYMBOLS)
    assert encoding.decode(json.loads(json.dumps(encoding.encode(a)))) == a
    with assuming(example) as assumed:
        answers = a < b, sizes.equal(a, b)
    for point in [example, *others]:
        x, y = compute(first, point), compute(second, point)
        assert sizes.evaluate(a, point) == x
        assert x >= 0 or not sizes.is_nonnegative(a)
        if all(condition.holds(point) for condition in assumed.conditions):
            assert answers == (x < y, x == y)
            for name, refined in assumed.refinements.items():
                assert sizes.evaluate(refined, point) == point[name]
                assert all(point[s.name] >= s.least for s in sizes.symbols(refined))
        else:
            assert point is not example


def test_what_cancels_is_an_int():
    assert (n * m * 6) // (m * 2) == 3 * n
    assert divmod(512 * n + 35, 32) == (16 * n + 1, 3)
    assert (n * m - 1) // m == n - 1
    assert math.prod([n + 1, m, 4]) // (n + 1) == 4 * m
    assert sizes.gcd(6 * n * m, 4 * n) == 2 * n
    assert str(ceil_div(n * m, 32) * 2 - n) == "2*((m*n + 31) // 32) - n"
    assert pickle.loads(pickle.dumps(n // 2 + m)) == n // 2 + m


@pytest.mark.parametrize(
    "size",
    [
        n * m - n,
        n % 32,
        31 - n % 32,
        m - 1 - n % m,
        ceil_div(n, 32) * 32 - n,
        ceil_div(n, 32) - 1,
        ceil_div(n, m) - 1,
        2 * ceil_div(symbol("n", 3), 2) - 4,
        n - ceil_div(n, 32),
        256 - sizes.minimum(n, 256),
        sizes.minimum(n, 256) - 1,
    ],
    ids=str,
)
def test_the_bounds_of_loops_are_proved(size):
    assert sizes.is_nonnegative(size)
    assert not sizes.is_nonnegative(size - 1)


@pytest.mark.parametrize(
    ("question", "answer", "condition", "refinements"),
    [
        (lambda: n - 2 > 0, True, "n >= 3", {"n": symbol("n", 3)}),
        (lambda: bool(n - 1), True, "n >= 2", {"n": symbol("n", 2)}),
        (lambda: n > 100, False, "100 >= n", {}),
        (lambda: sizes.equal(n, 4), False, "n != 4", {}),
        (lambda: sizes.equal(n, 8), True, "n == 8", {"n": 8}),
        (lambda: sizes.equal(n, m + 1), True, "n == m + 1", {"n": m + 1}),
        (lambda: bool(n % 2), False, "n == 2*(n // 2)", {}),
        (lambda: len(range(n)), 8, "n == 8", {"n": 8}),
    ],
)
def test_a_question_leaves_a_condition(question, answer, condition, refinements):
    with assuming({"n": 8, "m": 7}) as assumed:
        assert question() == answer
        assert sizes.hint(n * m) == 56
    assert list(map(str, assumed.conditions)) == [condition]
    assert assumed.refinements == refinements
    assert all(place.startswith("test_size.py:") for place in assumed.conditions.values())


def test_a_condition_may_divide_by_a_size_that_only_an_earlier_one_makes_positive():
    with assuming({"n": 2}) as assumed:
        assert -1 // (n // 2) >= -1
    assert assumed.refinements == {"n": symbol("n", 2)}
