"""Chooses what forward saves, and gives each reader in backward its own copy of what it recomputes.

A reader is a region of the backward graph, or all of PyTorch's ops that read one tensor. Each
makes its own choice, as a minimum cut through the few nodes behind what it needs. It pays for what
it reads and computes, and for saving whatever no other reader has saved. So after
`y = relu(norm(x))`, the next convolution reads y, while the norm's gradient, which reads x anyway,
finds the signs of y from that.

What the user has checkpointed is no choice of ours. Backward replays those nodes themselves, once,
which is how PyTorch knows to restore the generator for random ones.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from te_ops.torch._backend.graphs import nodes
from te_ops.torch._backend.graphs.nodes import byte_count, tensors_in, value_of
from te_ops.torch._backend.graphs.sizes import Sizes
from te_ops.torch._backend.graphs.support import Support
from te_ops.torch._backend.lowerings import Kind
from te_ops.torch._backend.partition import costs, cut
from te_ops.torch._backend.partition.exposure import Exposure
from te_ops.torch._backend.regions import grouping


@dataclass
class _Reader:
    #: Pairs of a node of backward, and an operand that forward could give it.
    uses: list[tuple[fx.Node, fx.Node]] = field(default_factory=list)
    #: The tensor that PyTorch's ops read, which has to be in memory.
    whole: fx.Node | None = None
    #: Each node that it might need, and whether it may recompute that.
    cone: dict[fx.Node, bool] = field(default_factory=dict)
    #: When it last chose, the part of the cost of saving each node that fell to it, if not all.
    shares: dict[fx.Node, float] | None = None
    saved: set[fx.Node] = field(default_factory=set)
    recomputed: set[fx.Node] = field(default_factory=set)


def choose(
    graph: fx.Graph, forward: Collection[fx.Node], gradients: Collection[object], exposure: Exposure
) -> list[fx.Node]:
    """The nodes to save. Backward's nodes are changed to read only those, and copies."""
    chooser = _Chooser(graph, forward, gradients, exposure)
    readers = chooser.readers()
    keepers = Counter(chooser.inputs_of_checkpoints())
    regions = Counter(node for reader in readers if not reader.whole for node in reader.cone)
    # At first a region hopes that all who could use a node will share its cost. Then it knows.
    for is_first in (True, False):
        for reader in readers:
            keepers.subtract(reader.saved)
            hopes = regions if is_first and not reader.whole else Counter()
            shared = (node for node in reader.cone if keepers[node] or hopes[node] > 1)
            chooser.decide(reader, {x: 0 if keepers[x] else 1 / hopes[x] for x in shared})
            keepers.update(reader.saved)
    for reader in readers:
        _recompute(graph, reader)
    return [node for node in graph.nodes if keepers[node]]


class _Chooser:
    def __init__(
        self,
        graph: fx.Graph,
        forward: Collection[fx.Node],
        gradients: Collection[object],
        exposure: Exposure,
    ) -> None:
        self._forward, self._exposure = forward, exposure
        self._support = Support(graph, Sizes(graph))
        self._output = graph.output_node()
        self._replayed: set[fx.Node] = set()
        for node in filter(self._is_replayed, forward):
            self._replayed.add(node)
        #: In order. Nodes in neither pass need no tangent and are cheap, so they can run in either.
        self._backward: dict[fx.Node, None] = {}
        for node in graph.nodes:
            if node not in forward and node is not self._output:
                is_size = node.op != "placeholder" and isinstance(value_of(node), torch.SymInt)
                is_movable = is_size or nodes.is_item(node) or self._is_cheap(node)
                is_late = any(x in self._backward for x in node.all_input_nodes) or (
                    not is_size and self._follows_checkpoint(node)
                )
                if is_late or node in gradients or not is_movable:
                    self._backward[node] = None
        self._stored = self._stored_by_forward()

    def _is_replayed(self, node: fx.Node) -> bool:
        if _must_be_saved(node) or not tensors_in(value_of(node)):
            return False
        if nodes.is_item(node):
            return self._follows_checkpoint(node)
        is_view = self._support.kinds.get(node) is Kind.VIEW
        return nodes.is_checkpointed(node) or (is_view and self._follows_checkpoint(node))

    def _follows_checkpoint(self, node: fx.Node) -> bool:
        return not self._replayed.isdisjoint(node.all_input_nodes)

    def inputs_of_checkpoints(self) -> Iterator[fx.Node]:
        pending = [x for node in self._backward for x in node.all_input_nodes]
        pending = [*self._replayed.intersection(pending)]
        seen = set(pending)
        for node in pending:
            if node in self._replayed or (self._is_free(node) and self._is_cheap(node)):
                pending += (fresh := set(node.all_input_nodes) - seen)
                seen |= fresh
            else:
                yield node

    def _is_cheap(self, node: fx.Node) -> bool:
        if node.op == "get_attr":
            return True
        if self._follows_checkpoint(node) or _must_be_saved(node):
            return False
        if self._support.kinds.get(node) in (None, Kind.REDUCTION) or nodes.mutates(node):
            return False
        return torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())

    def _groups(self, part: Collection[fx.Node]) -> dict[fx.Node, grouping.Group]:
        with_tensors = [node for node in part if tensors_in(value_of(node))]
        return grouping.groups_of([*with_tensors, self._output], self._support)

    def _stored_by_forward(self) -> set[fx.Node]:
        """The nodes that are in memory whether or not they are saved."""
        support, groups = self._support, self._groups(self._forward)
        stored = {node for node in self._output.graph.nodes if node not in support.kinds}
        for node in (*self._forward, self._output):
            if not support.is_copied(node) and not isinstance(value_of(node), torch.SymInt):
                group = groups.get(node)
                stored.update(x for x in support.sources(node) if groups.get(x) is not group)
        return stored

    def readers(self) -> list[_Reader]:
        groups = self._groups(self._backward)
        readers: dict[Hashable, _Reader] = defaultdict(_Reader)
        for node in self._backward:
            for operand in node.all_input_nodes:
                if operand in self._backward or operand in self._replayed:
                    continue
                if node in groups:
                    reader = readers[groups[node]]
                else:
                    reader = readers[whole := self._viewed(operand)]
                    reader.whole = whole
                reader.uses.append((node, operand))
        for reader in readers.values():
            reader.cone = self._cone(reader)
        # What PyTorch reads is nearly always saved, so regions had better know of it.
        return sorted(readers.values(), key=lambda reader: reader.whole is None)

    def _viewed(self, node: fx.Node) -> fx.Node:
        while self._support.kinds.get(node) is Kind.VIEW and self._is_cheap(node):
            node = node.all_input_nodes[0]
        return node

    def _cone(self, reader: _Reader) -> dict[fx.Node, bool]:
        """It goes behind one stored value, but not two, or it would follow a residual stream."""
        cone: dict[fx.Node, bool] = {}
        near, far = [operand for _, operand in reader.uses], list[fx.Node]()
        for pending in (near, far):
            for node in pending:
                if node not in cone:
                    is_stored = node in self._stored and node.op != "get_attr"
                    cone[node] = self._is_cheap(node) and not (is_stored and pending is far)
                    if cone[node]:
                        (far if is_stored else pending).extend(node.all_input_nodes)
        return cone

    def decide(self, reader: _Reader, shares: dict[fx.Node, float]) -> None:
        if shares != reader.shares:
            side = cut.source_side(self._network(reader, shares), "reader", "forward")
            needed = {node for node in reader.cone if (node, "needed") in side}
            reader.recomputed = {node for node in needed if (node, "computed") in side}
            reader.saved, reader.shares = needed - reader.recomputed, shares

    def _network(
        self, reader: _Reader, shares: dict[fx.Node, float]
    ) -> Iterator[tuple[Hashable, Hashable, float]]:
        """A node that is needed is read, or else computed, and then its operands are needed."""
        for _, operand in reader.uses:
            yield "reader", (operand, "needed"), math.inf
        for node, is_cheap in reader.cone.items():
            needed, computed, is_whole = (node, "needed"), (node, "computed"), node is reader.whole
            if is_cheap and (self._is_free(node) or not _is_tensor(node)):
                yield needed, computed, math.inf
            else:
                read = 0 if is_whole else byte_count(node)
                yield needed, computed, read + int(shares.get(node, 1) * self._cost_of_saving(node))
            if is_cheap:
                written = byte_count(node) if is_whole else 0
                yield computed, "forward", written + self._cost_of_repeating(node)
                yield from ((computed, (x, "needed"), math.inf) for x in node.all_input_nodes)
            else:
                yield computed, "forward", math.inf

    def _cost_of_saving(self, node: fx.Node) -> int:
        if not _is_tensor(node):
            return 0
        size, exposure = byte_count(node), self._exposure
        if exposure.needs_copy(node):
            return 2 * size + costs.of_holding(node)
        if exposure.is_static(node):
            return 0
        if node not in self._stored:
            return size + costs.of_holding(node)
        # Between near equals, take the tensor that the caller cannot overwrite.
        return costs.of_holding(node) + (size // 4 if exposure.is_seen(node) else 0)

    def _cost_of_repeating(self, node: fx.Node) -> int:
        is_repeated = node in self._forward and not self._is_free(node) and not nodes.is_item(node)
        return costs.of_computing(node) if is_repeated else 0

    def _is_free(self, node: fx.Node) -> bool:
        """Views and constants are never saved."""
        return node.op == "get_attr" or self._support.is_copied(node)


def _must_be_saved(node: fx.Node) -> bool:
    """By a selective checkpoint's policy, or because it lies between two checkpoints."""
    return node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(value_of(node), Tensor)


def _recompute(graph: fx.Graph, reader: _Reader) -> None:
    copies: dict[fx.Node, fx.Node] = {}
    for user, operand in reader.uses:
        pending = [operand] if operand in reader.recomputed else []
        while pending:
            operands = pending[-1].all_input_nodes
            if missing := [x for x in operands if x in reader.recomputed and x not in copies]:
                pending += missing
            elif (node := pending.pop()) not in copies:
                with graph.inserting_before(user):
                    copies[node] = graph.node_copy(node, lambda x: copies.get(x, x))
        user.replace_input_with(operand, copies.get(operand, operand))
