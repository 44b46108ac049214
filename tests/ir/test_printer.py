"""What the printer writes is read back by Python, and must mean the same."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from te_ops import Spec
from te_ops._ir import expr, reducer
from te_ops._ir.expr import Buffer
from te_ops._ir.graph import Graph
from te_ops._ir.index import Axis, Index, make_axes
from te_ops._ir.nest import Nest, Opaque, SelectLargest, Write
from te_ops._ir.printer import Printer

AXES = make_axes([24, 5])
I0, I1 = map(Index.of, AXES)
X, Y = Buffer("float32", 120), Buffer("float32", 5)
A, B, C = (expr.load(X, I0 + i) for i in range(3))

INDICES = st.recursive(
    st.sampled_from([I0, I1]),
    lambda inner: (
        st.builds(Index.__add__, inner, inner | st.integers(-9, 9))
        | st.builds(Index.__mul__, inner, st.integers(-4, 6))
        | st.builds(Index.__floordiv__, inner, st.integers(2, 6))
        | st.builds(Index.__mod__, inner, st.integers(2, 6))
    ),
    max_leaves=6,
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(INDICES)
def test_an_index_and_its_sign_test_evaluate_as_printed(index):
    code = compile(f"{index}, {expr.nonneg(index)}", "printed", "eval")
    for i0, i1 in itertools.product(range(24), range(5)):
        value = index.at(dict(zip(AXES, (i0, i1), strict=True)))
        assert eval(code, {"i0": i0, "i1": i1}) == (value, value >= 0)


@pytest.mark.parametrize(
    ("index", "text"),
    [
        (I1 + I0 * 5, "5*i0 + i1"),
        (I0 * -1 + 23, "23 - i0"),
        (I0 // 6 * -1, "-(i0 // 6)"),
        ((I0 + 1) % 7, "(i0 + 1) % 7"),
        (I0 % 6 * 4 + I0 // 6, "4*(i0 % 6) + i0 // 6"),
        (I0 % 2 * 12 + I0 // 2 % 3 * 4 + I0 // 6, "12*(i0 % 2) + 4*(i0 // 2 % 3) + i0 // 6"),
        (I0 - I0 // 6, "i0 - i0 // 6"),
    ],
)
def test_indices(index, text):
    assert str(index) == text


def test_the_order_of_terms_is_the_one_that_emitted_code_depends_on():
    second, tenth = Axis(2, 9), Axis(10, 9)
    index = Index.of(second) + Index.of(tenth) + Index.of(second) // 2
    assert [atom for atom, _ in index.terms] == [*index.quotients(), tenth, second]
    assert (I0 // 6).sort_key == (
        "Index(terms=((Quotient(dividend=Index(terms=((i0:24, 1),), constant=0), divisor=6), 1),),"
        " constant=0)"
    )


@pytest.mark.parametrize(
    ("node", "text"),
    [
        (A + B + C, "a + b + c"),
        (A + (B + C), "a + (b + c)"),
        ((A - B) * C + 0.1, "(a - b) * c + 0.1"),
        ((A < B).equals(C < 0), "(a < b) == (c < 0.0)"),
        (((A < 0) | (B < 0)) & ~(C < 0), "(a < 0.0 or b < 0.0) and not (c < 0.0)"),
        (expr.cast(A, "int32") / 2 & 7, "truncdiv(int32(a), 2) & 7"),
        ((A + B) * (A + B), "v0 = a + b\nv0 * v0"),
        (expr.load(X, I0 - 1, expr.nonneg(I0 - 1)), "t0[i0 - 1, mask=i0 >= 1]"),
        (expr.load(X, I1, shift=expr.cast(A, "int64")), "t0[i1 + int64(a)]"),
    ],
)
def test_expressions(node, text):
    short = str(node).replace("t0[i0]", "a").replace("t0[i0 + 1]", "b").replace("t0[i0 + 2]", "c")
    assert short == text


@pytest.mark.parametrize("link", [lambda v: v * v, lambda v: v + 1], ids=["shared", "chain"])
def test_a_deep_expression_prints_in_linear_space(link):
    value = A
    for _ in range(3000):
        value = link(value)
    assert 3000 < len(str(value)) < 30 * 3000
    assert max(map(len, str(value).splitlines())) < 100 and len(repr(value)) < 250


def test_a_graph():
    x = expr.load(X, I0 * 5 + I1)
    total, spare = Buffer("float32", 5), Buffer("int32", 5)
    write = Write((total,), I1, (x * x,), reducer.named("add", "float32"))
    nest = Nest(AXES, (write,), frozenset(AXES[:1]))
    stages = nest, SelectLargest((total,), (Y, spare), 5, 5, True)
    graph = Graph((Spec((24, 5), "float32"),), (Spec((5,), "float32"),), (X, Y), stages, {})
    assert str(graph).splitlines() == [
        "input in0: float32[120]",
        "output out0: float32[5]",
        "temp t0: float32[5]",
        "temp t1: int32[5]",
        "for i0 in range(24) reduce, i1 in range(5):",
        "    v0 = in0[5*i0 + i1]",
        "    t0[i1] += v0 * v0",
        "out0, t1 = SelectLargest(t0, width=5, count=5, by_rank=True)",
    ]
    assert repr(write) == "<Write v0 = t0[5*i0 + i1]; t1[i1] += v0 * v0>"
    assert repr(Opaque((X,), (Y,), object(), "why")) == "<Opaque t1 = Opaque(t0, reason='why')>"
    assert str(write.reducer) == "def add(p0, p1):  # identity 0.0\n    return p0 + p1"


def test_no_two_buffers_share_a_name():
    printer = Printer({X: "t0", Y: "t0"})
    assert [printer.name(b) for b in (X, Y, Buffer("bool", 1))] == ["t0", "t0'", "t1"]
