"""Each of the verifier's checks can fail. The rest of the suite shows that valid IR passes."""

from dataclasses import replace

import pytest

import te_ops
from te_ops._ir import expr, reducer
from te_ops._ir.expr import Buffer
from te_ops._ir.graph import Graph
from te_ops._ir.index import Axis, Index, make_axes
from te_ops._ir.nest import Nest, Opaque, Write
from te_ops._ir.verify import InvalidIR, verify
from te_ops._lower.inliner import Inliner

AXES = make_axes([4, 6])
I0, I1 = map(Index.of, AXES)
FLAT = I0 * 6 + I1
X, Y, T = (Buffer("float32", size) for size in (24, 24, 4))
SPEC = te_ops.Spec((4, 6), "float32")
GRAPH = Graph((SPEC,), (SPEC,), (X, Y), (), {})
ELEMENT, INTEGER = expr.load(X, FLAT), expr.const(1, "int32")
ADD = reducer.named("add", "float32")
SUM = Nest(AXES, (Write((T,), I0, (ELEMENT,), ADD),), frozenset(AXES[1:]))
SCALE = Nest(AXES, (Write((Y,), FLAT, (ELEMENT / expr.load(T, I0),)),))


def summing(**changes):
    return [replace(SUM, writes=(replace(SUM.writes[0], **changes),)), SCALE]


def storing(value=ELEMENT, offset=FLAT, buffer=Y):
    return [Nest(AXES, (Write((buffer,), offset, (value,)),))]


FAULTS = [
    ("not numbered in order", [replace(SUM, axes=AXES[::-1]), SCALE]),
    ("not numbered in order", [replace(SUM, axes=(*AXES, Axis(3, 2))), SCALE]),
    ("too few points", [replace(SUM, axes=(*AXES, Axis(2, 1))), SCALE]),
    ("a reduced axis is not", [replace(SUM, reduced=frozenset([Axis(1, 7)])), SCALE]),
    ("writes nothing", [Nest(AXES, ())]),
    ("a value uses an axis", storing(expr.load(X, Index.of(Axis(1, 7))))),
    ("parameter is used outside", storing(ADD.results[0])),
    ("dtypes do not agree: add", storing(ELEMENT + INTEGER)),
    ("dtypes do not agree: lt", storing(expr.cast(ELEMENT < INTEGER, "float32"))),
    ("dtypes do not agree: select", storing(expr.select(INTEGER, ELEMENT, 0))),
    ("dtypes do not agree: load", storing(expr.load(X, FLAT, shift=INTEGER))),
    ("dtypes do not agree: bitcast", storing(expr.bitcast(expr.const(1, "int8"), "float32"))),
    ("unmasked load", storing(expr.load(X, FLAT + 1))),
    ("unmasked load", storing(expr.load(X, FLAT // 5 * 6))),
    ("one value for each buffer", summing(values=(ELEMENT, ELEMENT))),
    ("of its buffer's dtype", storing(INTEGER)),
    ("no reduced axis", [replace(SUM, reduced=frozenset()), SCALE]),
    ("dtypes of its values", summing(values=(INTEGER,))),
    ("not linear in the axes", summing(offset=I1)),
    ("store at .* is out of bounds", storing(offset=FLAT + 1)),
    ("collide along i0", storing(offset=I0 * 5 + I1)),
    ("collide along i1", storing(offset=I0)),
    ("leave elements unwritten", storing(buffer=Buffer("float32", 25))),
    ("reads a buffer that it writes", [replace(SUM, writes=SUM.writes + SCALE.writes)]),
    ("read before it is written", [SCALE, SUM]),
    ("an input is written", storing(expr.const(0, "float32"), buffer=X)),
    ("written twice", [SUM, SCALE, Opaque((X,), (Y,), None, "")]),
    ("written twice", [SUM, replace(SCALE, writes=SCALE.writes * 2)]),
    ("output 0 is never written", [SUM]),
]


def test_the_stages_that_the_faults_are_planted_in_are_valid():
    masked = expr.load(X, FLAT + 1, expr.nonneg(FLAT * -1 + 22))
    for stages in (summing(), storing(), storing(masked), storing(expr.load(X, (FLAT + 7) % 24))):
        verify(GRAPH, stages, normalised=True)


@pytest.mark.parametrize(("message", "stages"), FAULTS, ids=[message for message, _ in FAULTS])
def test_a_fault_is_found(message, stages):
    with pytest.raises(InvalidIR, match=message):
        verify(GRAPH, stages, normalised=True)


def test_the_suite_verifies_what_it_compiles(monkeypatch):
    monkeypatch.setattr(Inliner, "store", lambda *_: None)
    with pytest.raises(pytest.fail.Exception, match=r"the lowered IR is invalid.*never written"):
        te_ops.op(lambda x: x + x).compile(SPEC)
