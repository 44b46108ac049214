"""Kernels with run-time extents beside fixed ones, on the same arguments."""

import dataclasses
import functools
import runpy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import te_ops
from te_ops._bench import measure, op_cases
from te_ops._bench.figures import Result
from te_ops._bench.op_cases import OpCase
from te_ops._bench.timing import interleave
from te_ops._errors import Error
from te_ops._jit import dynamic
from te_ops._jit.patterns import History
from te_ops._jit.request import Request
from te_ops._runtime.target import HOST
from te_ops._spec import Spec, Specs
from te_ops.ops._core.samples import Case, Draw, Workload
from te_ops.testing import assert_close

FIXED = "fixed"
#: The axes that vary, as places in (N, H, W, C). A transformer's are (batch, 1, length, hidden).
VARYING = {"N": (0,), "N, H, W": (0, 1, 2), "all": (0, 1, 2, 3)}

_EXAMPLES = Path(__file__).parents[2] / "examples"
_HIDDEN_STATES = ((8, 1, 128, 512), (16, 1, 197, 768), (8, 1, 1024, 1024))
#: Batch, heads, length and length.
_ATTENTION_SCORES = ((8, 8, 77, 77), (4, 12, 197, 197), (2, 16, 512, 512))

Size = tuple[int, int, int, int]


class Subject(NamedTuple):
    """A case that can be had at other sizes."""

    case: OpCase
    size: Size
    #: Blank arguments of a size.
    resized: Callable[[Size], Case]
    #: How the outputs for some arguments differ from the reference's, or None.
    checker: Callable[[Case], Callable[[Any], str | None]]


def from_catalogue(case: OpCase) -> Subject:
    record, workload = case.record, case.workload
    assert record
    assert workload
    return Subject(
        case,
        workload.size,
        lambda size: record.case(dataclasses.replace(workload, size=size), blank=True),
        lambda call: functools.partial(record.mismatch, expected=record.expected(call)),
    )


def transformer() -> Iterator[Subject]:
    """The examples' softmax and layer norm, and their gradients."""
    softmax, norm = (
        runpy.run_path(str(_EXAMPLES / f"{name}.py"))[name] for name in ("softmax", "layer_norm")
    )
    for size in _HIDDEN_STATES:
        yield from _both_ways(softmax, _softmax, size, lambda n, _, w, c: [(n, w, c)])
        yield from _both_ways(norm, _layer_norm, size, lambda n, _, w, c: [(n, w, c), (c,), (c,)])
    for size in _ATTENTION_SCORES:
        yield from _both_ways(softmax, _softmax, size, lambda n, h, w, _: [(n, h, w, w)])


def _softmax(x: Any, dy: Any) -> tuple[Any, ...]:
    y = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    return y, y * (dy - (dy * y).sum(-1, keepdims=True))


def _layer_norm(x: Any, gamma: Any, beta: Any, dy: Any) -> tuple[Any, ...]:
    std = np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    z, g = (x - x.mean(-1, keepdims=True)) / std, dy * gamma
    dx = (g - g.mean(-1, keepdims=True) - z * (g * z).mean(-1, keepdims=True)) / std
    return z * gamma + beta, dx, (dy * z).sum((0, 1)), dy.sum((0, 1))


def _both_ways(
    op: te_ops.Op, reference: Callable[..., Any], size: Size, shapes: Callable[..., Any]
) -> Iterator[Subject]:
    """`reference` takes the inputs and a cotangent, and gives the output and the gradients."""
    count, label = len(shapes(*size)), f"{op_cases.shape_text(shapes(*size)[0])} float32"

    def subject(op: te_ops.Op, inputs: int, outputs: slice) -> Subject:
        def make(size: Size, blank: bool = True) -> Case:
            draw = Draw(Workload(size), blank=blank)
            return Case(*map(draw.tensor, (shapes(*size) * 2)[:inputs]))

        def checker(call: Case) -> Callable[[Any], str | None]:
            wide = [x.astype("float64") for x in (call.inputs * 2)[: count + 1]]
            return functools.partial(_mismatch, reference(*wide)[outputs])

        case = OpCase(op._definition.name, op, functools.partial(make, size), label)
        return Subject(case, size, make, checker)

    yield subject(op, count, slice(1))
    yield subject(te_ops.vjp(op), count + 1, slice(1, None))


def _mismatch(expected: Sequence[Any], outputs: Any) -> str | None:
    try:
        assert_close(outputs if isinstance(outputs, tuple) else (outputs,), tuple(expected))
    except AssertionError as error:
        return str(error)
    return None


def compare(subject: Subject, rounds: int, *, named: bool = False) -> Result:
    """Time the fixed kernel, and one for each choice of the axes that vary."""
    call = subject.case.make(False)
    op = subject.case.op.bind(**call.attributes)
    make = _named if named else _after_three_sizes
    kernels = {name: make(op, _other_sizes(subject, axes)) for name, axes in VARYING.items()}
    fixed = te_ops.op(op, dynamic=False).bind(**call.attributes)
    kernels[FIXED] = fixed.compile(*call.inputs) if named else fixed
    calls = {name: functools.partial(kernel, *call.inputs) for name, kernel in kernels.items()}
    mismatch = subject.checker(call)
    for name, run in calls.items():
        if difference := mismatch(run()):
            raise Error(
                f"{subject.case.name} is wrong on {subject.case.label} ({name}): {difference}"
            )
    timings = interleave(calls, rounds)
    return measure.describe(subject.case) | {
        "ratios": {name: timings[name].median / timings[FIXED].median for name in VARYING},
        **{name: timing.as_json() for name, timing in timings.items()},
    }


#: Between the three sizes of N, H, W and C. Some records round C up to a whole number of groups.
_STEPS = (2, 3, 4, 133)


def _other_sizes(subject: Subject, axes: Sequence[int]) -> list[Specs]:
    """The inputs of three calls. The last is a quarter shorter on each axis, or one longer."""

    def specs(step: int) -> Specs:
        n, h, w, c = (
            (length - length // 4 if length > 3 else length + 1) + step * _STEPS[axis]
            if axis in axes
            else length
            for axis, length in enumerate(subject.size)
        )
        inputs = subject.case.op._definition.complete_tensors(subject.resized((n, h, w, c)).inputs)
        return tuple(None if x is None else Spec(x.shape, x.dtype.name) for x in inputs)

    return [specs(2), specs(1), specs(0)]


def _after_three_sizes(op: te_ops.Op, calls: Sequence[Specs]) -> Callable[..., Any]:
    """A copy of the op that has had these calls. The first two kernels are never built."""
    fresh = te_ops.op(op).bind(**op._attributes)
    *earlier, third = (Request(fresh._definition, s, fresh._attributes, HOST) for s in calls)
    for request in earlier:
        dynamic.remember(request)
    dynamic.start(third)
    return fresh


def _named(op: te_ops.Op, calls: Sequence[Specs]) -> Callable[..., Any]:
    """A kernel with a name for each axis on which these calls differ."""
    pattern, _ = functools.reduce(History.after, calls, History()).pattern(calls[-1])
    return op.compile(*pattern)
