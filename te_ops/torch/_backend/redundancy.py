"""Removes the nodes that repeat another's value: no-ops, and common subexpressions."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx

from te_ops._torch_internals import schema_of
from te_ops.torch._backend import aliases, nodes, strides
from te_ops.torch._backend.nodes import tensors_in, value_of

aten = torch.ops.aten

#: Ops that may only copy their first operand, each with a test of its other arguments.
_COPIES: dict[Any, Callable[..., bool]] = {
    aten.clone.default: lambda: True,
    aten._to_copy.default: lambda: True,
    torch.ops.prims.convert_element_type.default: lambda dtype: True,
    aten.constant_pad_nd.default: lambda pad, value=0: all(amount == 0 for amount in pad),
}


def remove_redundancy(graph: fx.Graph) -> None:
    written, given = aliases.written(graph), aliases.given(graph)
    kept = written | aliases.exposed(graph)
    seen: dict[Hashable, fx.Node] = {}
    #: A node that has to stay still has a twin, by which its readers are found to be equal. So
    #: layers that each keep their quantiser's scale share the quantised input.
    twins: dict[fx.Node, fx.Node] = {}
    constants: set[fx.Node] = set()
    writes = 0

    def call_key(node: fx.Node) -> Hashable:
        is_stable = not any(nodes.storages(x) & written for x in node.all_input_nodes)
        arguments = fx.map_arg((node.args, sorted(node.kwargs.items())), lambda x: twins.get(x, x))
        return node.target, _key(arguments), is_stable or str(writes)

    for node in list(graph.nodes):
        writes += nodes.mutates(node)
        if aliases.is_view(node):
            _shorten_chain(node)
        elif strides.is_plain(value_of(node)):
            seen[_view_key(node)] = node
        if not _is_pure(node) or nodes.storages(node) & written:
            continue
        if all(x in constants or not tensors_in(value_of(x)) for x in node.all_input_nodes):
            constants.add(node)
        if nodes.storages(node) & kept:
            if node not in constants:  # To share one would tie its readers into one region.
                twins[node] = seen.setdefault(("kept", call_key(node)), node)
            continue
        # The caller may write to an input or an output before the backward pass reads its copy.
        if _is_plain_copy(node) and not nodes.storages(aliases.base_of(node)) & (kept | given):
            twin = aliases.base_of(node)
        elif aliases.is_view(node) and strides.is_plain(value_of(node)):
            twin = seen.setdefault(_view_key(node), node)
        else:
            twin = seen.setdefault(call_key(node), node)
        if twin is not node:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)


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


def _view_key(node: fx.Node) -> Hashable:
    """The same for views of the same elements, by whatever chain."""
    return aliases.root_of(node), strides.geometry(value_of(node))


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
        view.meta["val"] = fx.node.map_aggregate(
            value, lambda x: memory.as_strided(x.shape, x.stride(), x.storage_offset())
        )
