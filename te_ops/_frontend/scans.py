"""Scans as TE stages: `h[i]` follows from `h[i - 1]` and the operands at `i`, along one axis.

| Kind     | Operands | `h[i]`                   | `h[-1]` |
|----------|----------|--------------------------|---------|
| `add`    | x        | `h[i - 1] + x[i]`        | 0       |
| `mul`    | x        | `h[i - 1] * x[i]`        | 1       |
| `affine` | a, b     | `h[i - 1] * a[i] + b[i]` | 0       |

The last is there for the gradient of `mul`, and is its own. A reversed scan starts at the end.
Each is a tagged `te.extern` stage. The schedule rules supply the code, and only TVM runs its body.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from tvm import te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from te_ops._frontend import markers
from te_ops._frontend.extents import to_tir
from te_ops._frontend.values import dtype_of, shape_of


class Recurrence(NamedTuple):
    kind: str
    axis: int
    reverse: bool = False

    @staticmethod
    def of(op: Any) -> "Recurrence":
        return Recurrence(str(op.attrs["kind"]), int(op.attrs["axis"]), bool(op.attrs["reverse"]))

    @property
    def initial(self) -> int:
        return int(self.kind == "mul")

    def scan(self, *operands: te.Tensor) -> te.Tensor:
        """Every `h[i]`. The operands have one shape and one dtype."""
        return te.extern(
            [operands[0].shape],
            list(operands),
            self._loops,
            name=f"scan_{self.kind}",
            dtype=[dtype_of(operands[0])],
            tag=markers.SCAN,
            attrs=self._asdict(),
        )

    def delayed(self, x: te.Tensor) -> te.Tensor:
        """At each step the element of the step before, and at the first the initial value."""
        shape = [to_tir(n) for n in shape_of(x)]

        def element(*at: Any) -> Any:
            exists, before = self._before(at, shape)
            return te.if_then_else(exists, x(*before), tirx.const(self.initial, dtype_of(x)))

        return te.compute(shape, element, "delayed")

    def _before(self, at: Sequence[Any], shape: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
        """Whether a step comes before this one, and its indices."""
        i, n = at[self.axis], shape[self.axis]
        exists, before = (i + 1 < n, i + 1) if self.reverse else (i > 0, i - 1)
        return exists, (*at[: self.axis], before, *at[self.axis + 1 :])

    def _loops(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        shape = outputs[0].shape
        with IRBuilder() as builder, ExitStack() as loops:
            steps = [loops.enter_context(T.serial(extent)) for extent in shape]
            if self.reverse:
                steps[self.axis] = shape[self.axis] - 1 - steps[self.axis]
            *operands, result = map(T.buffer_proxy, (*inputs, *outputs))
            at, (exists, before) = tuple(steps), self._before(steps, shape)
            initial = tirx.const(self.initial, outputs[0].dtype)
            value = te.if_then_else(exists, result[before], initial)
            if self.kind != "add":
                value *= operands[0][at]
            result[at] = value if self.kind == "mul" else value + operands[-1][at]
        return builder.get()
