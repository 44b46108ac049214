"""Lowers an op's TE graph to our IR."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from te_ops._frontend.limits import producers_first
from te_ops._ir.expr import Buffer
from te_ops._ir.graph import Graph
from te_ops._ir.nest import Stage
from te_ops._lower import inline_limits
from te_ops._lower.inliner import Inliner
from te_ops._lower.tensors import Storage, Tensor, key_of, spec_of
from te_ops._lower.topi_checks import check_stage
from te_ops._spec import Spec, output_order
from te_ops._symbolic.size import hint


def read_graph(
    inputs: Sequence[tuple[Any, Spec]],
    outputs: Sequence[Any],
    orders: Sequence[Sequence[int]] = (),
) -> Graph:
    """Lower the TE tensors `outputs`, given the placeholders that they are computed from."""
    input_specs = tuple(spec for _, spec in inputs)
    usual = (output_order(spec_of(tensor).shape, input_specs) for tensor in outputs)
    output_specs = tuple(map(spec_of, outputs, orders or usual))
    storages = [Storage.of(spec) for spec in input_specs + output_specs]
    output_storages = list(zip(outputs, storages[len(inputs) :], strict=True))

    largest = max((hint(storage.buffer.size) for storage in storages), default=0)
    inliner = Inliner(
        {key_of(tensor): storage for tensor, storage in reversed(output_storages)}, largest
    )
    for (tensor, _), storage in zip(inputs, storages, strict=False):
        inliner.tensors[key_of(tensor)] = Tensor.stored_in(storage)
    ops = producers_first([tensor.op for tensor in outputs])
    uses = Counter(key_of(tensor) for sources in ops.values() for tensor in sources)
    uses.update(map(key_of, outputs))
    passes, cuts = inline_limits.count_passes(ops, outputs), inline_limits.cuts(ops)
    for op in ops:
        check_stage(op)
    for op in ops:
        inliner.read(op)
        for tensor in map(op.output, range(op.num_outputs)):
            if op in cuts:
                inliner.cut(tensor)
            if uses[key_of(tensor)] > 1:
                inliner.share(tensor, passes[op])
    for tensor, storage in output_storages:
        inliner.store(inliner.tensors[key_of(tensor)], storage)

    arguments = tuple(storage.buffer for storage in storages)
    stages = _without_dead_stages(inliner.stages, {*arguments[len(inputs) :], *inliner.faults})
    return Graph(input_specs, output_specs, arguments, stages, inliner.faults)


def _without_dead_stages(stages: Sequence[Stage], wanted: set[Buffer]) -> tuple[Stage, ...]:
    kept = []
    for stage in reversed(stages):
        if stage.size != 0 and wanted.intersection(stage.written):
            wanted.update(stage.reads)
            kept.append(stage)
    return tuple(reversed(kept))
