"""Rewrites a graph of ATen ops as one that calls regions, and PyTorch for the rest."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from te_ops._runtime.arrays import tensor_strides
from te_ops._runtime.domain import Extents
from te_ops._torch_internals import take_inputs_in_a_list
from te_ops.torch._backend import grouping, nodes
from te_ops.torch._backend.nodes import value_of
from te_ops.torch._backend.outline import outline
from te_ops.torch._backend.region import Region
from te_ops.torch._backend.sizes import Sizes
from te_ops.torch._backend.support import Support
from te_ops.torch._core.tensor_checks import present_value

_watchers: list[list["FusedGraph"]] = []


@dataclass
class FusedGraph:
    module: fx.GraphModule
    #: Each with its run-time extents in the call that was traced.
    regions: list[tuple[Region, Extents]] = field(default_factory=list)
    #: The name of each op that is left to PyTorch, and the reason.
    left: list[tuple[str, str]] = field(default_factory=list)

    def start(self) -> Callable[..., Any]:
        """Begin to build the kernels, and return the function that runs the graph."""
        for region, extents in self.regions:
            region.start(extents)
        for seen in _watchers:
            seen.append(self)
        return take_inputs_in_a_list(self.module)


@contextlib.contextmanager
def watching() -> Iterator[list[FusedGraph]]:
    """Collects the graphs that any thread compiles meanwhile."""
    _watchers.append(seen := [])
    try:
        yield seen
    finally:
        _watchers[:] = [other for other in _watchers if other is not seen]


def fuse(module: fx.GraphModule) -> FusedGraph:
    graph = module.graph
    Sizes(graph).stop_measuring_results()
    graph.eliminate_dead_code()
    support = Support(graph, Sizes(graph))
    writer = _Writer(graph, support)
    for step in grouping.schedule(graph, support):
        if isinstance(step, list):
            writer.call_region(step)
        else:
            writer.copy(step)
    left = [(str(node.target), why) for node, why in reversed(support.reasons.items())]
    return FusedGraph(fx.GraphModule(module, writer.graph), writer.regions, left)


class _Writer:
    def __init__(self, source: fx.Graph, support: Support) -> None:
        self.graph = fx.Graph()
        self.regions: list[tuple[Region, Extents]] = []
        self._support = support
        inputs = source.find_nodes(op="placeholder")
        self._copies = {node: self.graph.node_copy(node) for node in inputs}
        self._sizes = Sizes(self.graph)

    def copy(self, node: fx.Node) -> fx.Node:
        """The node in the new graph. A view or a constant is added when PyTorch first needs it."""
        if node not in self._copies:
            self._copies[node] = self.graph.node_copy(node, self.copy)
        return self._copies[node]

    def call_region(self, group: Sequence[fx.Node]) -> None:
        program, inputs, outputs, rulers, extents = outline(group, self._support)
        region = Region(program, value_of(outputs[0]).device, len(rulers))
        self.regions.append((region, extents))
        arguments = (*map(self.copy, inputs), *map(self._sizes.node_for, rulers))
        call = self.graph.call_function(region, arguments)
        for position, node in enumerate(outputs):
            result = self.graph.call_function(operator.getitem, (call, position))
            result.meta = node.meta
            self._copies[node] = result if nodes.mutates(node) else self._as_eager(result)

    def _as_eager(self, result: fx.Node) -> fx.Node:
        """Give axes of length 1 eager's strides, from which PyTorch's ops choose a layout."""
        x = value_of(result)
        spec, is_dense = nodes.layout_of(x)
        if not is_dense or tensor_strides(spec) == tuple(map(present_value, x.stride())):
            return result
        shape, strides = ([*map(self._sizes.node_for, sizes)] for sizes in (x.shape, x.stride()))
        return self.graph.call_method("as_strided_", (result, shape, strides))
