"""Rewrites of what quantisation-aware training adds to a graph."""

import functools
import operator
from typing import Any

import torch
from torch import fx

from te_ops.torch._backend.graphs import aliases, nodes, strides
from te_ops.torch._backend.graphs.editing import add_call, add_node, operand_of
from te_ops.torch._backend.graphs.nodes import value_of
from te_ops.torch._backend.lowerings import observers, quantizers, ranges
from te_ops.torch._backend.rewrites import convolutions, folded_norms

aten = torch.ops.aten

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_NUMBERS = (*_FLOATS, torch.int8, torch.int32, torch.int64)


def speed_up_quantizers(graph: fx.Graph) -> None:
    for op, rewrite in (
        (aten._to_copy.default, _cast_zeros),
        (aten.maximum.default, _find_one_end),
        (aten.amax.default, _compare_as_integers),
        (aten.div.Tensor, folded_norms.multiply_before_norm),
        (observers.observe, functools.partial(folded_norms.observe_before_norm, {})),
        (quantizers.fake_quantize, _pad_afterwards),
    ):
        for node in graph.find_nodes(op="call_function", target=op):
            rewrite(node)
        graph.eliminate_dead_code()


def _rows(node: Any, op: Any) -> tuple[fx.Node, bool] | None:
    """x and `keepdim`, if the node reduces the last axis of floats with this op."""
    if (x := operand_of(node, op)) is None:
        return None
    (_, dims, keepdim), _ = nodes.as_lowering_takes(op, node.args, node.kwargs)
    value = value_of(x)
    is_last = value.ndim > 1 and dims in ([-1], [value.ndim - 1])
    return (x, keepdim) if is_last and value.dtype in _FLOATS else None


def _is_zeros(node: Any) -> bool:
    return operand_of(node, aten.full.default) is not None and repr(node.args[1]) in ("0", "0.0")


def _cast_zeros(cast: fx.Node) -> None:
    """Symmetric weights of one shape share a zero point. Unless it is a constant, that ties them
    all into one region."""
    y = value_of(cast)
    is_fixed = all(type(n) is int for n in y.shape) and not cast.kwargs.get("pin_memory")
    if (
        _is_zeros(aliases.root_of(aliases.base_of(cast)))
        and is_fixed
        and y.dtype in _NUMBERS
        and y.is_contiguous()
    ):
        cast.target, cast.args = aten.full.default, (list(y.shape), 0)
        cast.kwargs = {"dtype": y.dtype, "device": y.device}


def _beside_zero(node: Any, op: Any) -> Any:
    """x, if the node is `op(x, zeros_like(x))`."""
    x = operand_of(node, op)
    return x if x and _is_zeros(node.args[1]) and _kind(node) == _kind(x) else None


def _kind(node: fx.Node) -> Any:
    return value_of(node).dtype, strides.formulas(value_of(node).shape)


def _find_one_end(node: Any) -> None:
    """max(−min(min x, 0), max(max x, 0)), from which a symmetric scale comes, is max|x|."""
    low = _beside_zero(operand_of(node.args[0], aten.neg.default), aten.minimum.default)
    high = _beside_zero(node.args[1], aten.maximum.default)
    if (rows := _rows(low, aten.amin.default)) and rows == _rows(high, aten.amax.default):
        node.target, node.args = ranges.largest, rows


def _compare_as_integers(high: fx.Node) -> None:
    """That needs no test for NaN, which is most of the work on a short group."""
    if not (rows := _rows(high, aten.amax.default)):
        return
    x, keepdim = rows
    if (signed := operand_of(x, aten.abs.default)) and value_of(signed).dtype in _FLOATS:
        high.target, high.args, high.kwargs = ranges.largest, (signed, keepdim), {}
    elif low := next((user for user in x.users if _rows(user, aten.amin.default) == rows), None):
        both = add_call(min(low, high), ranges.extremes, *rows)
        for position, end in enumerate((low, high)):
            end.replace_all_uses_with(add_call(end, operator.getitem, both, position))


def _pad_afterwards(rounded: Any) -> None:
    """An observer's grid has a code for 0, so a convolution can add the zeros by itself."""
    pad, *grid = rounded.args
    is_observed = operand_of(operand_of(grid[2], operator.getitem), observers.observe)
    if not (is_observed and folded_norms.adds_margins(pad)) or any(pad.args[2:]) or pad.kwargs:
        return
    if grid[3] is not None or any(u.target not in convolutions.OPERANDS for u in rounded.users):
        return
    x, amounts = pad.args[:2]
    inner = add_call(rounded, rounded.target, x, *grid)
    padded = add_node(rounded, pad.target, (inner, amounts), value_of(rounded))
    rounded.replace_all_uses_with(padded)
    for mask in [user for user in pad.users if user.target is quantizers.mask]:
        _mask_after_crop(mask)


def _mask_after_crop(mask: Any) -> None:
    """The same for the gradient: crop(dy·mask(pad(x))) is crop(dy)·mask(x)."""
    pad, *grid = mask.args
    x, amounts = pad.args[:2]
    for product in list(mask.users):
        dy = operand_of(product, aten.mul.Tensor)
        if dy and product.args[1] is mask and grid[3] is None and _kind(dy) == _kind(pad):
            for crop in list(product.users):
                if operand_of(crop, pad.target) and crop.args[1] == [-n for n in amounts]:
                    inside = add_call(crop, crop.target, dy, crop.args[1])
                    passes = add_call(mask, mask.target, x, *grid)
                    crop.target, crop.args = product.target, (inside, passes)
