"""Rewrites a graph of ATen ops as one that calls regions, and PyTorch for the rest."""

import contextlib
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from te_ops._libraries import collector_paused
from te_ops._runtime.arrays import tensor_strides
from te_ops._runtime.domain import Extents
from te_ops._torch_internals.backend import OutputCode, is_profiling, take_inputs_in_a_list
from te_ops.torch._backend.graphs import nodes
from te_ops.torch._backend.graphs.nodes import value_of
from te_ops.torch._backend.graphs.sizes import Sizes
from te_ops.torch._backend.graphs.support import Support
from te_ops.torch._backend.lowerings import Kind
from te_ops.torch._backend.regions import foreach, grouping, script, sharing
from te_ops.torch._backend.regions.foreach import Foreach
from te_ops.torch._backend.regions.outline import Outlined, outline
from te_ops.torch._backend.regions.region import Region
from te_ops.torch._backend.regions.script import Script
from te_ops.torch._core.tensor_checks import present_value

_watchers: list[list["FusedGraph"]] = []
_listeners: list[list["FusedGraph"]] = []


class FusedGraph(OutputCode):
    """It is called with a list of its inputs, which it empties. It can be pickled."""

    def __init__(
        self, code: Script, regions: list[tuple[Region, Extents]], left: list[tuple[str, str]]
    ) -> None:
        self.script = code
        #: Each with its run-time extents in the call that was traced.
        self.regions = regions
        #: The name of each op that is left to PyTorch, and the reason.
        self.left = left
        #: What the script was written from, for those who were watching.
        self.module: fx.GraphModule | None = None
        take_inputs_in_a_list(self)
        self._run: Callable[[list[Any]], Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedGraph, (self.script, self.regions, self.left)

    def start(self) -> Callable[[list[Any]], Any]:
        """Begin to build the kernels side by side, as the first call otherwise does."""
        if self._run is None:
            called = {*map(id, self.script.constants)}  # The others are in a `Foreach`.
            with collector_paused():
                for region, extents in self.regions:
                    if id(region) in called:
                        region.start(extents)
            self._run = self.script.function()
        return self._run

    def __call__(self, inputs: list[Any]) -> Any:
        run = self._run or self.start()
        for heard in _listeners:
            heard.append(self)
        return self._run_profiled(inputs) if is_profiling() else run(inputs)

    def post_compile(self, *_: Any) -> None:
        """AOTAutograd calls this on a graph from the cache, which needs nothing more."""

    @functools.cached_property
    def _run_profiled(self) -> Callable[[list[Any]], Any]:
        return self.script.function(profiled=True)


def watching() -> contextlib.AbstractContextManager[list[FusedGraph]]:
    """Collects the graphs that any thread compiles meanwhile. None comes from the cache."""
    return _collecting(_watchers)


def listening() -> contextlib.AbstractContextManager[list[FusedGraph]]:
    """Collects the graphs that any thread runs meanwhile, once for each call."""
    return _collecting(_listeners)


@contextlib.contextmanager
def _collecting(collectors: list[list[FusedGraph]]) -> Iterator[list[FusedGraph]]:
    found: list[FusedGraph] = []
    collectors.append(found)
    try:
        yield found
    finally:
        collectors[:] = [other for other in collectors if other is not found]


def is_watched() -> bool:
    return bool(_watchers)


def fuse(module: fx.GraphModule) -> FusedGraph:
    graph = module.graph
    Sizes(graph).stop_measuring_results()
    graph.eliminate_dead_code()
    support = Support(graph, Sizes(graph))
    writer = _Writer(graph, support)
    steps: Any = grouping.schedule(graph, support)
    for are_regions, run in itertools.groupby(steps, lambda step: isinstance(step, list)):
        if are_regions:
            for batch in foreach.batches([outline(group, support) for group in run]):
                writer.call_regions(batch)
        else:
            for node in run:
                writer.copy(node)
    regions = writer.finish()
    left = [(str(node.target), why) for node, why in reversed(support.reasons.items())]
    fused = FusedGraph(script.write(writer.graph, module), regions, left)
    for seen in _watchers:
        fused.module = fused.module or fx.GraphModule(module, writer.graph)
        seen.append(fused)
    return fused


class _Writer:
    def __init__(self, source: fx.Graph, support: Support) -> None:
        self.graph = fx.Graph()
        self._support = support
        inputs = source.find_nodes(op="placeholder")
        self._copies = {node: self.graph.node_copy(node) for node in inputs}
        self._sizes = Sizes(self.graph)
        self._calls: dict[fx.Node, Extents] = {}
        self._batched: list[Region] = []
        self._windows: dict[tuple[Any, ...], fx.Node] = {}
        seen = [*inputs, *source.output_node().all_input_nodes]
        #: For each storage, how many of the graph's inputs and outputs lie in it.
        self._exposed = Counter(storage for node in seen for storage in nodes.storages(node))

    def copy(self, node: fx.Node) -> fx.Node:
        """The node in the new graph. A view or a constant is added when PyTorch first needs it."""
        if node not in self._copies:
            if node.op == "output":
                operand = self._returned
            else:
                operand = self._read if sharing.only_reads(node) else self.copy
            self._copies[node] = self.graph.node_copy(node, operand)
        return self._copies[node]

    def call_regions(self, batch: Sequence[Outlined]) -> None:
        first, device = batch[0], value_of(batch[0].outputs[0]).device
        regions = [Region(one.program, device, len(one.rulers)) for one in batch]
        inputs = dict.fromkeys(node for one in batch for node in one.inputs)
        arguments = (*map(self.copy, inputs), *map(self._sizes.node_for, first.rulers))
        if len(batch) == 1:
            call = self.graph.call_function(regions[0], arguments)
            self._calls[call] = first.extents
        else:
            positions = {node: position for position, node in enumerate(inputs)}
            rows = [[positions[node] for node in one.inputs] for one in batch]
            call = self.graph.call_function(Foreach(regions, rows), arguments)
            self._batched += regions
        for position, node in enumerate(node for one in batch for node in one.outputs):
            result = self.graph.call_function(operator.getitem, (call, position))
            result.meta = node.meta
            self._copies[node] = result if nodes.mutates(node) else self._as_eager(result)

    def finish(self) -> list[tuple[Region, Extents]]:
        """Hand each region the inputs that die in it, as objects that nothing else holds."""
        positions = {node: position for position, node in enumerate(self.graph.nodes)}
        dying = {call: sharing.dying_inputs(call, positions) for call in self._calls}
        regions: list[tuple[Region, Extents]] = [(region, {}) for region in self._batched]
        for call, extents in self._calls.items():
            region: Any = call.target
            call.target = region = region.taking(dying[call])
            regions.append((region, extents))
            with self.graph.inserting_before(call):
                for position in region.dying:
                    call.update_arg(
                        position, self.graph.call_method("detach", (call.args[position],))
                    )
        return regions

    def _read(self, node: fx.Node) -> fx.Node:
        """The operand of an op that only reads it."""
        base = node
        # The offset of `as_strided` is from the storage's start, and that is not traced.
        while self._is_lowered_view(base) and base.target is not torch.ops.aten.as_strided.default:
            base = base.all_input_nodes[0]
        if base is node or not sharing.is_window_of(node, base):
            return self.copy(node)
        x, y = value_of(base), value_of(node)
        sizes = x.shape, x.stride(), y.shape, y.stride(), [y.storage_offset() - x.storage_offset()]
        if not all(self._sizes.can_compute(n) for some in sizes for n in some):
            return self.copy(node)
        whole, due, shape, strides, (offset,) = (tuple(map(self._sizes.node_for, s)) for s in sizes)
        if (shape, strides, offset) == (whole, due, 0):
            return self.copy(base)
        if (call := (self.copy(base), due, shape, strides, offset)) not in self._windows:
            self._windows[call] = self.graph.call_function(sharing.window, call)
        return self._windows[call]

    def _returned(self, node: fx.Node) -> fx.Node:
        """A view needs its base's version counter only if the caller has both."""
        is_alone = all(self._exposed[storage] == 1 for storage in nodes.storages(node))
        if is_alone and node not in self._copies:
            self._copies[node] = self._read(node)
        return self.copy(node)

    def _is_lowered_view(self, node: fx.Node) -> bool:
        return self._support.kinds.get(node) is Kind.VIEW

    def _as_eager(self, result: fx.Node) -> fx.Node:
        """Give axes of length 1 eager's strides, from which PyTorch's ops choose a layout."""
        x: Tensor = value_of(result)
        spec, is_dense = nodes.layout_of(x)
        if not is_dense or tensor_strides(spec) == tuple(map(present_value, x.stride())):
            return result
        shape, strides = ([*map(self._sizes.node_for, sizes)] for sizes in (x.shape, x.stride()))
        restrided = self.graph.call_method("as_strided_", (result, shape, strides))
        restrided.meta = result.meta
        return restrided
