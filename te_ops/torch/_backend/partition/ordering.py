"""Orders the two products of a product's gradient so that less memory is live at once.

Autograd computes `dy @ w` before `dy.T @ x`, or the other way round, whatever their sizes. If the
one that frees x goes first, the other's result, which is as large, can take its place.
"""

import itertools
from collections.abc import Callable

import torch
from torch import fx

from te_ops.torch._backend.graphs import aliases, nodes
from te_ops.torch._backend.graphs.nodes import byte_count

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.bmm.default)


def order_products(backward: fx.Graph, is_static: Callable[[fx.Node], bool]) -> None:
    if any(map(nodes.mutates, backward.nodes)):
        return
    positions = {node: position for position, node in enumerate(backward.nodes)}
    last_readers = {root: node for node in backward.nodes for root in _roots(node)}

    def peak(first: fx.Node, second: fx.Node) -> int:
        dying = (x for x in _roots(first) - _roots(second) if last_readers[x] is first)
        freed = sum(byte_count(x) for x in dying if not is_static(x))
        return byte_count(first) + max(byte_count(second) - freed, 0)

    settled = None
    for a, b in itertools.pairwise([node for node in positions if node.target in _PRODUCTS]):
        if a is not settled and _roots(a) & _roots(b) and peak(b, a) < peak(a, b):
            settled = b
            moved = _with_views(a)
            users = {user for node in moved for user in node.users}.difference(moved)
            if all(positions[user] > positions[b] for user in users):
                for node in reversed([x for x in moved if positions[x] < positions[b]]):
                    b.append(node)


def _roots(node: fx.Node) -> set[fx.Node]:
    return set() if aliases.is_view(node) else set(map(aliases.root_of, node.all_input_nodes))


def _with_views(node: fx.Node) -> list[fx.Node]:
    """It and its views, each after its base."""
    found = [node]
    for base in found:
        found += [x for x in base.users if aliases.is_view(x) and aliases.base_of(x) is base]
    return found
