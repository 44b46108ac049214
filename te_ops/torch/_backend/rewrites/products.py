"""Gives matrix products operands that they can read in place, and makes no copy beyond that."""

from typing import Any

import torch
from torch import Tensor, fx

from te_ops.torch._backend.graphs import aliases, nodes, strides
from te_ops.torch._backend.graphs.editing import add_call, add_copy, arguments, run_again
from te_ops.torch._backend.graphs.nodes import value_of
from te_ops.torch._backend.lowerings import LOWERINGS, Kind

aten = torch.ops.aten

#: The positions of the matrices. Their strides have no effect on the result's.
_MATRICES: dict[Any, tuple[int, ...]] = {
    aten.mm.default: (0, 1),
    aten.bmm.default: (0, 1),
    aten.addmm.default: (1, 2),
    aten.baddbmm.default: (1, 2),
}
#: The same for attention's keys and values, which must have contiguous rows.
_ROWS: dict[Any, tuple[int, ...]] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: (1, 2),
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (2, 3),
}


def drop_needless_copies(graph: fx.Graph) -> None:
    """Remove each `contiguous()` that is a pass of its own, and that only products read."""
    fixed = aliases.written(graph)
    if any(map(aliases.may_run_in_backward, graph.nodes)):
        fixed |= aliases.given(graph) | aliases.exposed(graph)
    for copy in graph.find_nodes(op="call_function", target=aten.clone.default):
        source = aliases.base_of(copy)
        if (
            copy.kwargs.get("memory_format") is torch.contiguous_format
            and aliases.root_of(source).target not in LOWERINGS
            and not nodes.storages(source) & fixed
            and _is_matrix(x := value_of(source))
            and _is_read_only_by_products(copy, _is_contiguous_along(x, -1))
        ):
            _follow_views(copy.replace_all_uses_with(source))


def leave_transposing_to_products(graph: fx.Graph) -> None:
    """A batched product takes or gives a transposed matrix for free, where a copy is slow."""
    for copy in graph.find_nodes(op="call_function", target=aten.clone.default):
        source, y = aliases.base_of(copy), value_of(copy)
        if copy.kwargs.get("memory_format") is not torch.contiguous_format:
            continue
        if not _is_matrix(y) or not strides.is_plain(x := value_of(source)):
            continue
        if _is_contiguous_along(x, -2) and all(map(_joins_batches_for_products, copy.users)):
            order = (*range(y.ndim - 2), y.ndim - 1, y.ndim - 2)
            readers = copy.replace_all_uses_with(add_copy(copy, source, strides.in_order(y, order)))
            _follow_views(readers)
        elif (product := _lone_product(source)) and not _is_contiguous_along(x, -1):
            step, row = strides.formulas([x.stride(-1), value_of(product).shape[-1]])
            if step == row:  # The copy reads down the product's columns.
                _swap_operands(product)


def _joins_batches_for_products(view: fx.Node) -> bool:
    if view.target not in aliases.RESHAPES or not _is_read_only_by_products(view, has_rows=False):
        return False
    old, new = (strides.formulas(value_of(x).shape[-2:]) for x in (aliases.base_of(view), view))
    return old == new and value_of(view).ndim == 3


def _follow_views(readers: list[fx.Node]) -> None:
    """Give the views on the way to products the strides that their new base leads to."""
    while readers:
        if (view := readers.pop()).target not in _MATRICES | _ROWS:
            view.meta["val"] = run_again(view)
            readers += view.users


def _lone_product(node: fx.Node) -> fx.Node | None:
    """The batched product that it comes from, by views and pointwise ops with no other reader."""
    while len(node.users) == 1:
        if node.target is aten.bmm.default:
            return node if _is_matrix(value_of(node)) and not node.kwargs else None
        lowering = LOWERINGS.get(node.target)
        operands = [x for x in node.all_input_nodes if getattr(value_of(x), "ndim", 0)]
        if not lowering or lowering.kind is Kind.REDUCTION or len(operands) != 1:
            return None
        (node,) = operands
    return None


def _swap_operands(product: fx.Node) -> None:
    """a·b is (bᵀ·aᵀ)ᵀ. The copy to the traced strides fuses with its reader, at no cost."""
    a, b = (add_call(product, aten.transpose.int, x, 1, 2) for x in arguments(product))
    swapped = add_call(product, aten.transpose.int, add_call(product, product.target, b, a), 1, 2)
    product.replace_all_uses_with(add_copy(product, swapped, value_of(product)))


def copy_scattered_operands(graph: fx.Graph) -> None:
    """PyTorch would copy these in each product. The region that computes one does so for free."""
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        for position in _MATRICES.get(node.target, ()):
            x = value_of(operand := arguments(node)[position])
            is_ours = aliases.root_of(operand).target in LOWERINGS
            if is_ours and strides.is_plain(x) and _is_scattered(x):
                if operand not in copies:
                    dense = strides.in_order(x, tuple(range(x.ndim)))
                    copies[operand] = add_copy(node, operand, dense)
                node.update_arg(position, copies[operand])


def _is_contiguous_along(x: Tensor, axis: int) -> bool:
    return strides.formulas([x.stride(axis)]) == (1,)


def _is_matrix(x: Any) -> bool:
    """Whether BLAS takes its last two axes as they lie."""
    if not strides.is_plain(x) or x.is_conj() or x.is_neg():
        return False
    is_flat = {x.ndim - 2, x.ndim - 1} <= strides.long_axes(x)
    return is_flat and (_is_contiguous_along(x, -1) or _is_contiguous_along(x, -2))


def _is_scattered(x: Tensor) -> bool:
    return {x.ndim - 2, x.ndim - 1} <= strides.long_axes(x) and not _is_matrix(x)


def _transposes(node: fx.Node) -> bool:
    """Whether it swaps the last two axes."""
    if node.target is aten.transpose.int:
        rank = value_of(node).ndim
        return {dim % rank for dim in arguments(node)[1:]} == {rank - 2, rank - 1}
    return node.target is aten.t.default


def _is_read_only_by_products(node: fx.Node, has_rows: bool) -> bool:
    def takes(user: fx.Node) -> bool:
        if _transposes(user):
            return _is_read_only_by_products(user, has_rows=False)
        allowed = (_MATRICES | _ROWS if has_rows else _MATRICES).get(user.target, ())
        positions = {position for position, x in enumerate(user.args) if x is node}
        return bool(positions) and positions <= set(allowed) and node not in user.kwargs.values()

    return all(map(takes, node.users))
