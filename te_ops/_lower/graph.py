"""Lowers an op's TE graph to our IR."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from te_ops._frontend.limits import producers_first
from te_ops._ir.expr import Buffer
from te_ops._ir.graph import Graph
from te_ops._ir.nest import Stage
from te_ops._lower import inline_limits
from te_ops._lower.inliner import Inliner
from te_ops._lower.tensors import Home, Tensor, key_of, spec_of
from te_ops._lower.topi_checks import check_stage
from te_ops._spec import Spec


def read_graph(inputs: Sequence[tuple[Any, Spec]], outputs: Sequence[Any]) -> Graph:
    """Read the TE tensors `outputs`, given the placeholders that they are computed from."""
    input_specs = tuple(spec for _, spec in inputs)
    output_specs = tuple(_output_spec(tensor, input_specs) for tensor in outputs)
    homes = [Home.of(spec) for spec in input_specs + output_specs]
    output_homes = list(zip(outputs, homes[len(inputs) :], strict=True))

    largest = max((home.buffer.size for home in homes), default=0)
    inliner = Inliner({key_of(tensor): home for tensor, home in reversed(output_homes)}, largest)
    for (tensor, _), home in zip(inputs, homes, strict=False):
        inliner.tensors[key_of(tensor)] = Tensor.stored_in(home)
    ops = producers_first([tensor.op for tensor in outputs])
    uses = Counter(key_of(tensor) for sources in ops.values() for tensor in sources)
    uses.update(map(key_of, outputs))
    sweeps, cuts = inline_limits.count_sweeps(ops, outputs), inline_limits.cuts(ops)
    for op in ops:
        check_stage(op)
    for op in ops:
        inliner.read(op)
        for tensor in map(op.output, range(op.num_outputs)):
            if op in cuts:
                inliner.cut(tensor)
            if uses[key_of(tensor)] > 1:
                inliner.share(tensor, sweeps[op])
    for tensor, home in output_homes:
        inliner.store(inliner.tensors[key_of(tensor)], home)

    arguments = tuple(home.buffer for home in homes)
    stages = _needed(inliner.stages, {*arguments[len(inputs) :], *inliner.faults})
    return Graph(input_specs, output_specs, arguments, stages, inliner.faults)


def _output_spec(tensor: Any, inputs: Sequence[Spec]) -> Spec:
    """An output lies as the first input of its shape does, or as the input that it pads."""
    shape = spec_of(tensor).shape
    alike = [spec for spec in inputs if spec.shape == shape]
    largest = max(inputs, key=lambda spec: math.prod(spec.shape), default=None)
    if largest and len(largest.shape) == len(shape) and all(map(int.__ge__, shape, largest.shape)):
        alike.append(largest)
    return spec_of(tensor, alike[0].order if alike else None)


def _needed(stages: Sequence[Stage], wanted: set[Buffer]) -> tuple[Stage, ...]:
    kept = []
    for stage in reversed(stages):
        if stage.size and wanted.intersection(stage.written):
            wanted.update(stage.reads)
            kept.append(stage)
    return tuple(reversed(kept))
