"""Finds what is not vectorised in a nest, for the `slow:` lines of `explain`."""

from collections.abc import Iterator, Mapping

from te_ops._ir.expr import Buffer
from te_ops._ir.index import Axis, Quotient
from te_ops._ir.nest import Nest
from te_ops._symbolic.size import divides, hint
from te_ops.schedules.arithmetic import Arithmetic
from te_ops.schedules.cpu import transposes
from te_ops.schedules.cpu.memory import SHUFFLE_REACH
from te_ops.schedules.cpu.operations import library_calls
from te_ops.schedules.philox import slow_draws

_FEWEST_LANES = 4


def slow_paths(nest: Nest, names: Mapping[Buffer, str]) -> Iterator[str]:
    fastest, across = nest.axes[-1], transposes.across(nest)
    for load in nest.loads:
        if across and transposes.is_transposed(load, across, fastest):
            continue
        divided = any(_is_irregular(quotient, fastest) for quotient in load.index.quotients())
        far_apart = abs(hint(load.index.coefficient(fastest))) > SHUFFLE_REACH
        if divided or far_apart or fastest in load.args[1].axes:
            yield f"{names[load.attr]} is read one element at a time"
    for write in nest.writes:
        if not write.reducer and write.offset.coefficient(fastest) != 1:
            yield f"{names[write.buffers[0]]} is written one element at a time"
    yield from slow_draws(nest, [fastest])
    for function in library_calls(list(map(Arithmetic().value, nest.values))):
        yield f"{function} is a scalar library call"


def _is_irregular(quotient: Quotient, fastest: Axis) -> bool:
    """`j // 2` goes up alike in every vector, and so takes a shuffle rather than a gather."""
    dividend, divisor = quotient
    is_regular = divides(divisor, _FEWEST_LANES) and dividend.split(divisor)[1].axes <= {fastest}
    return fastest in dividend.axes and not is_regular
