"""Checks the invariants that the compiler passes rely on. The tests and `explain --ir` run it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from te_ops._errors import Error
from te_ops._ir.expr import COMPARISONS, NO_SHIFT, TRUE, Buffer, Node
from te_ops._ir.graph import Graph
from te_ops._ir.index import Index
from te_ops._ir.nest import Nest, Stage, Write
from te_ops._ir.scan import Scan
from te_ops._ir.scatter import ScatterReduce
from te_ops._spec import ITEMSIZE
from te_ops._symbolic.size import example


class InvalidIR(Error):
    """A bug in the compiler, never in the op."""


def verify(graph: Graph, stages: Sequence[Stage], *, normalised: bool) -> None:
    """`stages` compute the graph's outputs, in order. Nests are `normalised` from fusion on."""
    inputs = set(graph.arguments[: len(graph.inputs)])
    written: set[Buffer] = set()
    for stage in stages:
        problems = list(_nest_problems(stage, normalised)) if isinstance(stage, Nest) else []
        problems += _scatter_problems(stage) if isinstance(stage, ScatterReduce) else []
        problems += _scan_problems(stage, normalised)
        if problems := problems or list(_dataflow_problems(stage, inputs, written)):
            raise InvalidIR(f"{problems[0]}, in\n{stage}")
        written.update(stage.written)
    for number, buffer in enumerate(graph.arguments[len(graph.inputs) :]):
        if buffer.size != 0 and buffer not in written:
            raise InvalidIR(f"output {number} is never written")


def _dataflow_problems(stage: Stage, inputs: set[Buffer], written: set[Buffer]) -> Iterator[str]:
    for buffer in stage.reads:
        if buffer in stage.written:
            yield "a stage reads a buffer that it writes"
        elif buffer.size != 0 and buffer not in inputs and buffer not in written:
            yield "a buffer is read before it is written"
    stores = (
        [b for w in stage.writes for b in w.buffers] if isinstance(stage, Nest) else stage.outputs
    )
    if inputs.intersection(stores):
        yield "an input is written"
    if written.intersection(stores) or len(set(stores)) < len(stores):
        yield "a buffer is written twice"


def _nest_problems(nest: Nest, normalised: bool) -> Iterator[str]:
    axes, positions = frozenset(nest.axes), [axis.position for axis in nest.axes]
    # Lowering may leave out the axes that a bounds check does not depend on.
    has_gaps = normalised and positions != list(range(len(positions)))
    if has_gaps or any(a >= b for a, b in pairwise(positions)):
        yield "the axes are not numbered in order"
    if any(example(a.extent) < 1 or (normalised and a.extent == 1) for a in axes):
        yield "an axis has too few points"
    if not nest.reduced <= axes:
        yield "a reduced axis is not one of the nest's"
    if not nest.writes:
        yield "a nest writes nothing"
    if not all(value.axes <= axes for value in nest.values):
        yield "a value uses an axis that is not one of the nest's"
    for node in nest.nodes:
        if node.op == "param":
            yield "a reducer's parameter is used outside it"
        elif not _is_well_typed(node):
            operands = ", ".join(arg.dtype for arg in node.args)
            yield f"dtypes do not agree: {node.op}({operands}) gives {node.dtype}"
    for load in nest.loads:
        if load.args == (TRUE, NO_SHIFT) and _is_out_of_bounds(load.index, load.attr):
            yield f"the unmasked load at {load.index} is out of the bounds of {load.attr}"
    for write in nest.writes:
        yield from _value_problems(write, nest)
        yield from _store_problems(write, nest)


def _scatter_problems(stage: ScatterReduce) -> Iterator[str]:
    """Its terms must make a valid reduction, and its results a valid elementwise nest."""
    batch, column, dtype = stage.batch, stage.column, stage.value.dtype
    if not stage.position.axes <= {batch, stage.term}:
        yield "a position depends on the row or the column"
    total = Buffer(dtype, 0)
    terms = Write((total,), Index(), (stage.value,), stage.reducer)
    yield from _nest_problems(
        Nest((batch, column, stage.term), (terms,), frozenset([stage.term])), False
    )
    results = Write(stage.outputs, stage.offset, (stage.finished(stage.reducer.identity[0]),))
    yield from _nest_problems(Nest((batch, stage.row, column), (results,)), False)


def _scan_problems(stage: Stage, normalised: bool) -> Iterator[str]:
    if isinstance(stage, Nest) and any(node.op == "prefix" for node in stage.nodes):
        yield "a prefix is used outside a scan"
    if not isinstance(stage, Scan):
        return
    nest = stage.nest
    yield from _nest_problems(nest, normalised)
    if stage.axis not in nest.axes or nest.reduced:
        yield "a scan must run along one of its nest's axes, and reduce none"
    if sum(node.op == "prefix" for node in nest.nodes) != 1:
        yield "a scan does not have exactly one prefix"
    if stage.outputs != tuple(nest.written):
        yield "a scan's outputs are not what its nest writes"


def _is_well_typed(node: Node) -> bool:
    dtypes = [arg.dtype for arg in node.args]
    match node.op:
        case "const" | "index" | "nonneg":
            return not dtypes
        case "load":
            return dtypes == ["bool", "int64"] and node.dtype == node.attr.dtype
        case "select":
            return dtypes == ["bool", node.dtype, node.dtype]
        case "random":
            return dtypes == ["int64"] * 3 and node.dtype == "float32"
        case "cast":
            return len(dtypes) == 1
        case "bitcast":
            return [ITEMSIZE[dtype] for dtype in dtypes] == [ITEMSIZE[node.dtype]]
    if node.op in COMPARISONS:
        return node.dtype == "bool" and dtypes == dtypes[:1] * 2
    return set(dtypes) == {node.dtype}


def _is_out_of_bounds(index: Index, buffer: Buffer) -> bool:
    """True only if the index is sure to leave the buffer at some point."""
    if index.within(buffer.size):
        return False
    if not any(index.quotients()):
        return example(index.bounds[0]) < 0 or example(index.bounds[1] - buffer.size) >= 0
    # With quotients the bounds are not tight, so only the values at actual points count.
    last = {axis: axis.extent - 1 for axis in index.axes}
    corners = [{}, last, *({axis: end} for axis, end in last.items())]
    return not all(0 <= example(index.at(corner)) < example(buffer.size) for corner in corners)


def _value_problems(write: Write, nest: Nest) -> Iterator[str]:
    dtypes, how = [value.dtype for value in write.values], write.reducer
    if len(write.buffers) != len(dtypes):
        yield "a write does not have one value for each buffer"
    elif not how:
        if [buffer.dtype for buffer in write.buffers] != dtypes[:1]:
            yield "a write with no reducer must store one value, of its buffer's dtype"
    elif not nest.reduced:
        yield "a write has a reducer, and the nest has no reduced axis"
    # The buffers may be narrower: a float16 sum is accumulated in float32.
    elif not dtypes == how.dtypes == [result.dtype for result in how.results]:
        yield "a reducer does not have the dtypes of its values"


def _store_problems(write: Write, nest: Nest) -> Iterator[str]:
    """A write stores each element of its buffers exactly once: its offset is a dense layout."""
    offset = write.offset
    # An empty buffer is a CUDA trap, which stores nothing.
    if not (buffers := [buffer for buffer in write.buffers if buffer.size != 0]):
        return
    axes = [a for a in (nest.kept if write.reducer else nest.axes) if a.extent != 1]
    if write.reducer:
        # An outside axis numbers the partial results of a split reduction.
        axes += (axis for axis in offset.axes if axis.position < 0)
    if not {atom for atom, _ in offset.terms} <= set(axes):
        yield f"the store at {offset} is not linear in the axes that its write keeps"
    if any(_is_out_of_bounds(offset, buffer) for buffer in buffers):
        yield f"the store at {offset} is out of bounds"
    span = 1
    steps = {a: abs(example(offset.coefficient(a))) for a in axes if example(a.extent) > 1}
    for axis in sorted(steps, key=steps.__getitem__):
        if steps[axis] < span:
            yield f"the stores at {offset} collide along {axis.name}"
        span *= example(axis.extent)
    if any(span < example(buffer.size) for buffer in buffers):
        yield f"the stores at {offset} leave elements unwritten"
