"""The rule for a plain copy that stays in cache: the C library's, a piece for each task.

It knows how this CPU overwrites whole lines without reading them first, which a loop cannot do.
"""

from dataclasses import dataclass
from typing import ClassVar

from tvm import tirx

from te_ops._ir.expr import NO_SHIFT, TRUE
from te_ops._ir.index import Index
from te_ops._ir.nest import Nest
from te_ops._symbolic.size import are_constant, ceil_div
from te_ops.schedules.cpu import nest_rule
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.config import Config
from te_ops.schedules.cpu.machine import CACHE_LINE

_MIN_BYTES = 64 << 10


@dataclass(frozen=True)
class Copy:
    CHOICES: ClassVar = ("bypass", "parallel", "tasks")

    nest: Nest
    #: The elements of a task.
    piece: int

    @staticmethod
    def accepts(nest: Nest) -> bool:
        if len(nest.axes) != 1 or len(nest.writes) != 1 or not are_constant(nest.size):
            return False
        (write,), value = nest.writes, nest.values[0]
        return (
            not write.reducer
            and value.op == "load"
            and value.args == (TRUE, NO_SHIFT)
            and value.dtype == write.buffers[0].dtype != "bool"
            and all((at - Index.of(nest.axes[0])).is_constant for at in (value.index, write.offset))
            and nest.size * value.attr.itemsize >= _MIN_BYTES
        )

    @staticmethod
    def default(nest: Nest, config: Config, *, parallel: bool) -> "Copy":
        tasks = nest_rule.task_count(nest, config) if parallel else 1
        return Copy(nest, ceil_div(nest.size, tasks * CACHE_LINE) * CACHE_LINE)

    @property
    def tasks(self) -> int:
        return ceil_div(self.nest.size, self.piece)

    def describe(self) -> str:
        return "copy"

    def emit(self, builder: Builder) -> None:
        (write,), (load,), (axis,) = self.nest.writes, self.nest.values, self.nest.axes
        with builder.tasks(self.tasks, nest_rule.work(self.nest)) as task:
            first = task * self.piece
            count = tirx.Min(builder.size(self.piece), builder.index(first * -1 + axis.extent))
            target = builder.address(write.buffers[0], write.offset.substitute({axis: first}))
            source = builder.address(load.attr, load.index.substitute({axis: first}))
            nbytes = tirx.Mul(count, builder.size(load.attr.itemsize))
            # In place, the two are one.
            builder.emit(
                tirx.Evaluate(tirx.call_extern("handle", "memmove", target, source, nbytes))
            )
