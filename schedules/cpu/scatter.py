"""The rule for `ScatterRows`: rows of zeros, with values added at given positions."""

from dataclasses import dataclass

from tvm import tirx

from te_ops._ir import expr
from te_ops._ir.nest import ScatterRows
from te_ops.schedules.cpu import vectors
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.nest_rule import may_need_threads


@dataclass(frozen=True)
class Scatter:
    """Each row gets its values just after it is cleared, while it is in cache."""

    stage: ScatterRows
    lanes: int

    @property
    def tasks(self) -> int:
        (rows,) = self.stage.outputs
        return rows.size // self.stage.width if may_need_threads(rows.nbytes) else 1

    def describe(self) -> str:
        return f"scatter of {self.stage.count} into {self.stage.width}"

    def emit(self, builder: Builder) -> None:
        (values, positions), (rows,) = self.stage.inputs, self.stage.outputs
        width, count = self.stage.width, self.stage.count
        if rows.size == 0:
            return
        zero = [expr.const(0, rows.dtype)]
        with builder.tasks(rows.size // width, rows.nbytes, parallel=self.tasks != 1) as row:
            whole, rest = divmod(width, self.lanes)
            with builder.loop(whole) as i:
                vectors.write(builder, [rows], row * width + i * self.lanes, zero, self.lanes)
            if rest:
                vectors.write(builder, [rows], row * width + (width - rest), zero, rest)

            with builder.loop(count) as i:
                # A position out of range is an error, which a check of its own reports.
                position = expr.cast(expr.load(positions, row * count + i), "int64")
                position = expr.apply("max", expr.apply("min", position, width - 1), 0)
                total = expr.load(rows, row * width, shift=position) + expr.load(
                    values, row * count + i
                )
                scalar = vectors.scalars(builder)
                at = scalar.tir(expr.index_value(row * width) + position)
                builder.emit(
                    tirx.BufferStore(builder.buffers[rows], scalar.tir_to_store(total), [at])
                )
