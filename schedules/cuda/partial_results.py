"""Split reductions: many blocks each write partial results, and a second launch combines them."""

from te_ops._fusion.partials import with_partials
from te_ops._ir.index import Axis
from te_ops._ir.nest import Nest
from te_ops._symbolic.size import floor_divide, hint, maximum
from te_ops.schedules.cuda.sizes import ceil_div, expected

_SPLIT = -2
# So many iterations take about as long as a second launch.
_FEW_ITERATIONS = 4


def split_axis(splits: int) -> Axis:
    return Axis(_SPLIT, splits)


def count_splits(iterations: int, tasks: int, blocks: int) -> int:
    """How many ways to split each task's iterations, to come near `blocks` blocks.

    The hints say whether there is a second launch. If there is, the count follows the extents.
    """
    if expected(iterations) <= _FEW_ITERATIONS or 2 * hint(tasks) > blocks:
        return 1
    return ceil_div(iterations, ceil_div(iterations, maximum(floor_divide(blocks, tasks), 1)))


def split_reduction(nest: Nest, splits: int) -> tuple[Nest, Nest]:
    """The nest that writes the partial results, and the one that combines them."""
    return with_partials(nest, split_axis(splits))
