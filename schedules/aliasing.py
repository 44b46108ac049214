"""Works out which outputs may overwrite which inputs."""

from collections.abc import Sequence

from te_ops._ir.expr import NO_SHIFT, Buffer
from te_ops._ir.graph import Graph
from te_ops._ir.nest import Nest
from te_ops.schedules.step import Step


def in_place_pairs(graph: Graph, steps: Sequence[Step]) -> frozenset[tuple[int, int]]:
    """The (output, input) pairs in which no element is read after it is overwritten.

    The two have one dtype and size, and may differ in shape.
    """
    if graph.faults:
        # A call that fails must leave its inputs whole.
        return frozenset()
    inputs, outputs = graph.arguments[: len(graph.inputs)], graph.arguments[len(graph.inputs) :]
    return frozenset(
        (o, i)
        for o, output in enumerate(outputs)
        for i, source in enumerate(inputs)
        if (output.dtype, output.size) == (source.dtype, source.size)
        and _may_overwrite(output, source, steps)
    )


def _may_overwrite(output: Buffer, source: Buffer, steps: Sequence[Step]) -> bool:
    writer = next((step for step in steps if any(output in s.written for s in step.stages)), None)
    if writer is None:
        return True
    for step in steps[steps.index(writer) + 1 :]:
        if any(source in stage.reads for stage in step.stages):
            return False
    readers = [stage for stage in writer.stages if source in stage.reads]
    nest = next(stage for stage in writer.stages if output in stage.written)
    strides = writer.slice_strides
    if source in strides and strides[source] == strides.get(output):
        # The earlier stages have done with a slice before it is overwritten.
        readers = [
            stage for stage in writer.stages[writer.stages.index(nest) :] if stage in readers
        ]
    if not readers:
        return True
    if not isinstance(nest, Nest) or readers != [nest]:
        return False
    # Within a nest, each vector does all its loads before its stores.
    write = next(write for write in nest.writes if output in write.buffers)
    loads = [load for load in nest.loads if load.attr is source]
    return not write.reducer and all(
        load.index == write.offset and load.args[1] is NO_SHIFT for load in loads
    )
