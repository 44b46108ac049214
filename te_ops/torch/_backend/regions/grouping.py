"""Groups the nodes that te-ops computes into regions, and puts each between PyTorch's ops.

PyTorch's ops keep their order, and slot k is the place just before the k-th. A group may run in any
slot from that after its last operand to that of its first reader. Two groups merge if they have a
slot in common and no third must run between them. The merges that save most bytes go first.
"""

from __future__ import annotations

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from te_ops.torch._backend.graphs import nodes
from te_ops.torch._backend.graphs.nodes import byte_count, value_of
from te_ops.torch._backend.graphs.support import Support

aten = torch.ops.aten

#: A longer region takes long to compile, and is less likely to be shared between layers.
_MOST_NODES = 256
#: A value with more readers, such as a clipping factor, would tie them all into one region.
_WIDEST_FAN = 16
#: Reading a smaller tensor twice costs too little to merge its readers for.
_SHARED_BYTES = 1 << 14
#: A byte that need not be stored, against one that need not be read twice. It is high enough that a
#: recomputed mask joins its reader, rather than another reader of the floats that it comes from.
_STORED_WEIGHT = 8
#: They read a few rows of a table, so they gain nothing beside an op that reads all of it.
_GATHERS = (aten.embedding.default, aten.index_select.default, aten.index.Tensor)


@dataclass(eq=False)
class Group:
    nodes: list[fx.Node]
    first: int
    last: int
    #: Dictionaries keep their order, so each process makes the same regions.
    producers: dict[Group, None] = field(default_factory=dict)
    consumers: dict[Group, None] = field(default_factory=dict)

    def start_from(self, slot: int) -> None:
        pending = [self]
        while pending:
            if (group := pending.pop()).first < slot:
                group.first = slot
                pending += group.consumers

    def end_by(self, slot: int) -> None:
        pending = [self]
        while pending:
            if (group := pending.pop()).last > slot:
                group.last = slot
                pending += group.producers

    def reaches_indirectly(self, other: Group) -> bool:
        pending = [group for group in self.consumers if group is not other]
        seen = set(pending)
        while pending:
            if (group := pending.pop()) is other:
                return True
            if group.first <= other.first:
                fresh = [consumer for consumer in group.consumers if consumer not in seen]
                seen.update(fresh)
                pending += fresh
        return False


def schedule(graph: fx.Graph, support: Support) -> list[fx.Node | list[fx.Node]]:
    """PyTorch's nodes and each region's, in the order to run them. Views and constants are left
    out, for their readers to bring along."""
    return _Grouper(list(graph.nodes), support).place()


def groups_of(part: Sequence[fx.Node], support: Support) -> dict[fx.Node, Group]:
    """The group of each computed node, if this part of a graph, with its output, ran alone."""
    return _Grouper(part, support).groups


class _Grouper:
    def __init__(self, part: Sequence[fx.Node], support: Support) -> None:
        self._positions = {node: position for position, node in enumerate(part)}
        self._anchors = [node for node in part if node not in support.kinds]
        self._sources = {n: support.sources(n) for n in part if not support.is_copied(n)}
        self._readers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node, sources in self._sources.items():
            for source in sources:
                self._readers[source].append(node)
        computed = filter(support.is_computed, part)
        self.groups = {node: Group([node], 0, len(self._anchors) - 1) for node in computed}
        self._counters = self._find_counters()
        self._constrain()
        for node in filter(nodes.is_item, self.groups):
            self._unite(self.groups[node.all_input_nodes[0]], self.groups[node])
        edges = sorted(self._edges(), key=lambda edge: -edge[0])
        # One merge may remove the group that stood in the way of another.
        while sum(self._merge(a, b) for _, a, b in edges):
            pass

    def _find_counters(self) -> set[fx.Node]:
        """On a GPU, what follows from a 0-d input such as Adam's `step`, with no array's help.

        They are kept apart from the arrays, so that each region is elementwise and a `Foreach` can
        take it.
        """
        scalars: dict[fx.Node, None] = {}
        for node in filter(_is_scalar_on_gpu, self.groups):
            given = (x for x in self._sources[node] if x not in scalars)
            if all(x not in self.groups and _is_scalar_on_gpu(x) for x in given):
                scalars[node] = None
        found = {node.all_input_nodes[0] for node in scalars if nodes.mutates(node)}
        for node in scalars:
            if not found.isdisjoint(self._sources[node]):
                found.add(node)
        return found

    def _constrain(self) -> None:
        slots = {node: slot for slot, node in enumerate(self._anchors)}
        order = list(self._orderings())
        for before, after in order:
            if before in self.groups and after in self.groups:
                self.groups[before].consumers[self.groups[after]] = None
                self.groups[after].producers[self.groups[before]] = None
        for before, after in reversed(order):
            if before in slots and after in self.groups:
                self.groups[after].start_from(slots[before] + 1)
        for before, after in order:
            if before in self.groups and after in slots:
                self.groups[before].end_by(slots[after])

    def _orderings(self) -> Iterator[tuple[fx.Node, fx.Node]]:
        """Pairs of which the first must not run after the second."""
        readers: dict[int, list[fx.Node]] = defaultdict(list)
        barrier = [node for node in self._anchors if node.op == "placeholder"][-1:]
        since: list[fx.Node] = []
        for node, sources in self._sources.items():
            yield from ((source, node) for source in sources)
            if node in self.groups:
                yield from ((write, node) for write in barrier)
                since.append(node)
                if nodes.mutates(node):
                    for storage in nodes.storages(node):
                        yield from ((reader, node) for reader in readers[storage])
            elif nodes.mutates(node):  # Nothing moves past a write that PyTorch makes.
                yield from ((earlier, node) for earlier in since)
                barrier, since = [node], []
            for storage in set().union(*map(nodes.storages, sources)):
                readers[storage].append(node)

    def _edges(self) -> Iterator[tuple[int, fx.Node, fx.Node]]:
        """Pairs of nodes that gain by sharing a kernel, and how much."""
        for source, readers in self._readers.items():
            ours, size = [node for node in readers if node in self.groups], byte_count(source)
            if source in self.groups and (len(ours) <= _WIDEST_FAN or size >= _SHARED_BYTES):
                narrow = (node for node in ours if len(self._sources[node]) <= _WIDEST_FAN)
                yield from ((_STORED_WEIGHT * size, source, node) for node in narrow)
            if size >= _SHARED_BYTES:
                scanning = [node for node in ours if node.target not in _GATHERS]
                yield from ((size, *pair) for pair in itertools.pairwise(scanning))

    def _merge(self, first: fx.Node, second: fx.Node) -> bool:
        a, b = self.groups[first], self.groups[second]
        if (
            a is b
            or (first in self._counters) != (second in self._counters)
            or max(a.first, b.first) > min(a.last, b.last)
            or len(a.nodes) + len(b.nodes) > _MOST_NODES
            or a.reaches_indirectly(b)
            or b.reaches_indirectly(a)
        ):
            return False
        self._unite(a, b)
        return True

    def _unite(self, kept: Group, gone: Group) -> None:
        if len(kept.nodes) < len(gone.nodes):
            kept, gone = gone, kept
        for group, other in ((kept, gone), (gone, kept)):
            group.start_from(other.first)
            group.end_by(other.last)
        for producer in gone.producers:
            del producer.consumers[gone]
            if producer is not kept:
                producer.consumers[kept] = kept.producers[producer] = None
        for consumer in gone.consumers:
            del consumer.producers[gone]
            if consumer is not kept:
                consumer.producers[kept] = kept.consumers[consumer] = None
        kept.nodes += gone.nodes
        self.groups |= dict.fromkeys(gone.nodes, kept)

    def place(self) -> list[fx.Node | list[fx.Node]]:
        """A group runs early if that frees memory, and otherwise just before it is needed."""
        sorter = graphlib.TopologicalSorter({g: g.producers for g in self.groups.values()})
        groups = list(sorter.static_order())
        early: set[Group] = set()
        for group in reversed(groups):
            if self._frees_memory(group):
                group.end_by(group.first)
                early.add(group)
            elif any(other in early and other.last == group.last for other in group.consumers):
                early.add(group)
        slots: dict[int, list[list[fx.Node]]] = defaultdict(list)
        # Within a slot too: what the early ones read is then still in the cache.
        for group in sorted(groups, key=lambda group: group not in early):
            slots[group.last].append(sorted(group.nodes, key=self._positions.__getitem__))
        steps: list[fx.Node | list[fx.Node]] = []
        for slot, node in enumerate(self._anchors):
            steps += [*slots[slot], node]
        return steps

    def _frees_memory(self, group: Group) -> bool:
        def is_outside(node: fx.Node) -> bool:
            return self.groups.get(node) is not group

        read = {source for node in group.nodes for source in self._sources[node]}
        temporaries = (node for node in read if is_outside(node) and node.op == "call_function")
        written = (node for node in group.nodes if any(map(is_outside, self._readers[node])))
        # A few sums beside a result as large as the operand are no reason to let that go cold.
        return _bytes(written) <= _bytes(temporaries) * 9 // 8


def _is_scalar_on_gpu(node: fx.Node) -> bool:
    x = value_of(node)
    return isinstance(x, torch.Tensor) and not x.ndim and x.device.type == "cuda"


def _bytes(values: Iterable[fx.Node]) -> int:
    return sum(map(byte_count, values))
