"""Split reductions: many blocks each write partial results, and a second launch combines them."""

from te_ops._fusion.blocks import with_partials
from te_ops._ir.index import Axis
from te_ops._ir.nest import Nest
from te_ops.schedules.cuda.points import ceil_div

_SPLIT = -2
# So many iterations take about as long as a second launch.
_FEW_ITERATIONS = 4


def split_axis(splits: int) -> Axis:
    return Axis(_SPLIT, splits)


def count_splits(iterations: int, tasks: int, blocks: int) -> int:
    """How many ways to split each task's iterations, to come near `blocks` blocks."""
    if iterations <= _FEW_ITERATIONS or 2 * tasks > blocks:
        return 1
    return ceil_div(iterations, ceil_div(iterations, blocks // tasks))


def split_reduction(nest: Nest, splits: int) -> tuple[Nest, Nest]:
    """The nest that writes the partial results, and the one that combines them."""
    return with_partials(nest, split_axis(splits))
