"""Turns a small write to a large input, such as a KV cache, back into a write in place.

AOTAutograd traces `cache[:, 7] = k` as `cache.copy_(select_scatter(cache, k, 1, 7))`, which takes a
pass over the whole cache. It becomes `select(cache, 1, 7).copy_(k)`.
"""

from typing import Any

import torch
from torch import fx

from te_ops.torch._backend.graphs import aliases, nodes, strides
from te_ops.torch._backend.graphs.editing import add_node, arguments
from te_ops.torch._backend.graphs.nodes import byte_count, value_of

aten = torch.ops.aten

_VIEWS: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
_IN_PLACE: dict[Any, Any] = {
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter_add.default: aten.scatter_add_.default,
}
#: With a smaller input, or a larger share of it written, a fused pass is as cheap.
_LEAST_BYTES, _LEAST_RATIO = 1 << 16, 8


def write_in_place(graph: fx.Graph) -> None:
    """For a graph without gradients, which cannot need the old values later."""
    found = {}
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, new = arguments(write)[:2]
        if target.op == "placeholder" and not write.users and isinstance(new, fx.Node):
            scatters = _scatters(target, new)
            if scatters and _pays(target, scatters[-1]):
                found[write] = scatters
    exposed = aliases.exposed(graph) if found else set()
    for write, scatters in found.items():
        if _is_safe(write, scatters, exposed):
            _rewrite(write, scatters)


def _scatters(target: fx.Node, new: fx.Node) -> list[fx.Node]:
    """The ops that make the new value, each of which changes a part of the one before."""
    is_scatter = new.target in _VIEWS or new.target in _IN_PLACE
    if not is_scatter or not strides.is_plain(value_of(target)) or new.args[0] is not target:
        return []
    if new.target in _IN_PLACE:
        return [new]
    part = arguments(new)[1]
    base = part.args[0] if part.args and len(part.users) == 1 else None
    view = _VIEWS[new.target], (target, *new.args[2:]), new.kwargs
    if isinstance(base, fx.Node) and (base.target, base.args, base.kwargs) == view:
        return [new, *_scatters(base, part)]
    return [new]


def _operands(scatter: fx.Node) -> list[fx.Node]:
    """What it reads besides the old value."""
    found: list[fx.Node] = []
    fx.map_arg((scatter.args[1:], scatter.kwargs), found.append)
    return found


def _pays(target: fx.Node, innermost: fx.Node) -> bool:
    written = max(map(byte_count, _operands(innermost)))
    return byte_count(target) >= max(_LEAST_BYTES, _LEAST_RATIO * written)


def _is_safe(write: fx.Node, scatters: list[fx.Node], exposed: set[int]) -> bool:
    """Whether the input can stand for the new value, and nothing reads the old one afterwards."""
    target, new = arguments(write)[:2]
    if strides.formulas(value_of(new).stride()) != strides.formulas(value_of(target).stride()):
        return False
    old, readers = nodes.storages(target), set[fx.Node]()
    pending = write.graph.find_nodes(op="placeholder")
    while pending:
        if nodes.storages(node := pending.pop()) & old:
            readers.update(node.users)
            pending += node.users
    return not (
        nodes.storages(new) & exposed
        or any(nodes.storages(x) & old for x in _operands(scatters[-1]))
        or any(reader > scatters[-1] for reader in readers - {write, *scatters})
    )


def _rewrite(write: fx.Node, scatters: list[fx.Node]) -> None:
    target, new = arguments(write)[:2]
    part = target

    def add(op: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        node = add_node(scatters[-1], op, args, value)
        node.kwargs = kwargs
        return node

    for scatter in scatters:
        if view := _VIEWS.get(scatter.target):
            args = part, *scatter.args[2:]
            values, keywords = fx.map_arg((args, scatter.kwargs), value_of)
            part = add(view, args, scatter.kwargs, view(*values, **keywords))
    if op := _IN_PLACE.get((last := scatters[-1]).target):
        add(op, (part, *last.args[1:]), last.kwargs, value_of(part))
    else:
        add(aten.copy_.default, (part, last.args[1]), {}, value_of(part))
    write.graph.erase_node(write)
    new.replace_all_uses_with(target)
    for scatter in scatters:
        write.graph.erase_node(scatter)
