"""The stage that adds terms up at positions that are data, as in the gradient of a gather."""

import math
from dataclasses import dataclass, field

from te_ops._ir import expr
from te_ops._ir.expr import Buffer, Node
from te_ops._ir.index import Axis, Index, flatten
from te_ops._ir.nest import Extern
from te_ops._ir.reducer import Reducer, named, operands


@dataclass(frozen=True, eq=False, repr=False)
class ScatterReduce(Extern):
    """Each term is a vector along `column`, and is reduced into the row that is its position:

        total[batch, position(batch, term), column] += value(batch, term, column)
        output[batch, row, column] = result(total, batch, row, column)

    The output is dense, in that order. The totals are not stored.
    """

    inputs: tuple[Buffer, ...] = field(init=False)
    batch: Axis
    row: Axis
    column: Axis
    term: Axis
    #: A load of a row's number, or of -1 for a term that is left out.
    position: Node
    value: Node
    reducer: Reducer
    #: It has the total as the reducer's first operand.
    result: Node

    def __post_init__(self) -> None:
        loaded = dict.fromkeys(node.attr for node in self.nodes if node.op == "load")
        object.__setattr__(self, "inputs", tuple(loaded))

    @property
    def nodes(self) -> list[Node]:
        return expr.walk([self.position, self.value, self.result])

    @property
    def offset(self) -> Index:
        return flatten((self.batch, self.row, self.column))

    @property
    def lists(self) -> int:
        """How many lists of positions there are: one for each batch, or one for all."""
        return self.batch.extent if self.batch in self.position.axes else 1

    @property
    def points(self) -> int:
        """The values that are computed, and the results."""
        rows = self.term.extent + self.row.extent
        return math.prod((self.batch.extent, rows, self.column.extent))

    @property
    def accumulator(self) -> Reducer:
        """A float32 sum is kept in float64, so that a row may be hit any number of times."""
        is_narrow_sum = self.reducer.kind == "add" and self.value.dtype == "float32"
        return named("add", "float64") if is_narrow_sum else self.reducer

    def finished(self, total: Node) -> Node:
        """The result, given the total in any dtype."""
        dtype = self.value.dtype
        return expr.replace([self.result], {total_of(dtype): expr.cast(total, dtype)})[0]


def total_of(dtype: str) -> Node:
    """What stands for the total in a scatter's result."""
    return operands([dtype])[0][0]
