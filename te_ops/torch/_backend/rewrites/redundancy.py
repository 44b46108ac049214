"""Removes the nodes that repeat another's value: no-ops, and common subexpressions."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx

from te_ops._torch_internals.backend import schema_of
from te_ops.torch._backend.graphs import aliases, nodes, strides
from te_ops.torch._backend.graphs.nodes import tensors_in, value_of

aten = torch.ops.aten

#: Ops that may only copy their first operand, each with a test of its other arguments.
_COPIES: dict[Any, Callable[..., bool]] = {
    aten.clone.default: lambda: True,
    aten._to_copy.default: lambda: True,
    torch.ops.prims.convert_element_type.default: lambda dtype: True,
    aten.constant_pad_nd.default: lambda pad, value=0: all(amount == 0 for amount in pad),
}


def remove_redundancy(graph: fx.Graph) -> None:
    twins = _Twins(graph)
    for node in list(graph.nodes):
        if aliases.is_view(node):
            _shorten_chain(node)
        if (twin := twins.find(node)) is node:
            continue
        is_twin_exposed = bool(nodes.storages(twin) & twins.exposed)
        if is_twin_exposed or nodes.storages(node) & twins.exposed:
            # The node stays, as memory of its own, for the readers that could tell them apart.
            for user in [*filter(_reads_only_values, node.users)]:
                if not (is_twin_exposed and aliases.may_run_in_backward(user)):
                    user.replace_input_with(node, twin)
        else:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)


class _Twins:
    """Numbers the values of a graph, whose nodes it must be shown in order."""

    def __init__(self, graph: fx.Graph) -> None:
        self.exposed = aliases.exposed(graph)
        self._written = aliases.written(graph)
        #: The caller may write to these before the backward pass, which must then read a copy.
        self._shared = self.exposed | self._written | aliases.given(graph)
        self._writes = 0
        self._first: dict[Hashable, fx.Node] = {}
        self._twins: dict[fx.Node, fx.Node] = {}

    def find(self, node: fx.Node) -> fx.Node:
        """The first node with the same value, dtype and strides."""
        self._writes += nodes.mutates(node)
        twin = node
        if _is_pure(node) and not nodes.storages(node) & self._written:
            twin = self._twins[node] = self._look_up(node)
        if twin is node and not aliases.is_view(node) and strides.is_plain(value_of(node)):
            self._first[self._view_key(node)] = node
        return twin

    def _look_up(self, node: fx.Node) -> fx.Node:
        if _is_plain_copy(node):
            source = aliases.base_of(node)
            if not (nodes.storages(source) | nodes.storages(node)) & self._shared:
                return source
        if aliases.is_view(node) and strides.is_plain(value_of(node)):
            return self._first.setdefault(self._view_key(node), node)
        may_change = any(nodes.storages(x) & self._written for x in node.all_input_nodes)
        arguments = _key(node.args), _key(sorted(node.kwargs.items()))
        return self._first.setdefault((node.target, arguments, may_change * self._writes), node)

    def _view_key(self, node: fx.Node) -> Hashable:
        """The same for views of the same elements, by whatever chain."""
        root = aliases.root_of(node)
        return self._twins.get(root, root), strides.geometry(value_of(node))


def _reads_only_values(node: fx.Node) -> bool:
    """Whether it neither passes its operands' memory on, nor depends on where that is."""
    if node.op == "output" or nodes.is_item(node) or aliases.reads_memory(node):
        return False
    return nodes.storages(node).isdisjoint(set().union(*map(nodes.storages, node.all_input_nodes)))


def _is_pure(node: fx.Node) -> bool:
    """Whether equal arguments give it equal results, and it has no other effect."""
    op: Any = node.target
    if node.op != "call_function" or "unbacked_bindings" in node.meta or node.is_impure():
        return False
    if schema_of(op) is None:
        return getattr(operator, getattr(op, "__name__", ""), None) is op
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return not (is_random or "empty" in op.__name__ or aliases.reads_memory(node))


def _is_plain_copy(node: fx.Node) -> bool:
    """Whether it copies its operand to the same dtype, device and strides."""
    if node.target not in _COPIES or not _COPIES[node.target](*node.args[1:]):
        return False
    x, y = value_of(aliases.base_of(node)), value_of(node)
    if not (strides.is_plain(x) and strides.is_plain(y)) or x.is_conj() or x.is_neg():
        return False
    is_alike = x.device == y.device and strides.geometry(x) == strides.geometry(y)
    return is_alike and not node.kwargs.get("pin_memory")


def _key(argument: Any) -> Hashable:
    """It tells 1 from 1.0, and 0.0 from -0.0."""
    if isinstance(argument, list | tuple):
        return tuple(map(_key, argument))
    if isinstance(argument, torch.Tensor | torch.Generator):
        return id(argument)
    return argument if isinstance(argument, fx.Node) else repr(argument)


def _shorten_chain(view: fx.Node) -> None:
    """Skip a reshape that is reshaped again, and follow a base that has been replaced."""
    base, value = aliases.base_of(view), value_of(view)
    if not all(map(strides.is_plain, tensors_in(value))) or not nodes.storages(base):
        return
    # An axis of length 1 might get another stride, by which ops on images choose their layout.
    is_reshaped_again = view.target in aliases.RESHAPES and base.target in aliases.RESHAPES
    if is_reshaped_again and (value.ndim < 4 or 1 not in strides.formulas(value.shape)):
        source = aliases.base_of(base)
        if strides.is_plain(x := value_of(source)) and strides.can_view(x, value.shape):
            view.update_arg(0, source)
    if nodes.storages(view) != nodes.storages(base):
        memory = tensors_in(value_of(base))[0]
        moved = [
            memory.as_strided(x.shape, x.stride(), x.storage_offset()) for x in tensors_in(value)
        ]
        view.meta["val"] = moved if isinstance(value, list | tuple) else moved[0]
