"""Rewrites of what quantisation-aware training adds to a graph."""

import operator
from typing import Any

import torch
from torch import fx

from te_ops.torch._backend import aliases, nodes, strides
from te_ops.torch._backend.editing import add_node, run_again
from te_ops.torch._backend.lowerings import batch_norm, observers, ranges
from te_ops.torch._backend.nodes import byte_count, value_of

aten = torch.ops.aten

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_NUMBERS = (*_FLOATS, torch.int8, torch.int32, torch.int64)
_NORMS = (batch_norm.moments, batch_norm.normalise, batch_norm.gradients)
_MONOTONIC = (aten.relu.default, aten.hardtanh.default, aten.clamp.default)


def speed_up_quantizers(graph: fx.Graph) -> None:
    for op, rewrite in (
        (aten._to_copy.default, _cast_zeros),
        (aten.maximum.default, _find_one_end),
        (aten.amax.default, _compare_as_integers),
        (aten.div.Tensor, _multiply_before_norm),
        (observers.observe, _observe_before_norm),
    ):
        for node in graph.find_nodes(op="call_function", target=op):
            rewrite(node)
        graph.eliminate_dead_code()


def _operand(node: Any, *ops: Any) -> Any:
    """The first operand, if the node is a call of one of the ops."""
    return node.args[0] if isinstance(node, fx.Node) and node.target in ops else None


def _add(reader: fx.Node, op: Any, *args: Any) -> fx.Node:
    node = add_node(reader, op, args, None)
    is_item = op is operator.getitem
    node.meta["val"] = value_of(args[0])[args[1]] if is_item else run_again(node)
    return node


def _rows(node: Any, op: Any) -> tuple[fx.Node, bool] | None:
    """x and `keepdim`, if the node reduces the last axis of floats with this op."""
    if (x := _operand(node, op)) is None:
        return None
    (_, dims, keepdim), _ = nodes.as_lowering_takes(op, node.args, node.kwargs)
    value = value_of(x)
    is_last = value.ndim > 1 and dims in ([-1], [value.ndim - 1])
    return (x, keepdim) if is_last and value.dtype in _FLOATS else None


def _is_zeros(node: Any) -> bool:
    return _operand(node, aten.full.default) is not None and repr(node.args[1]) in ("0", "0.0")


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
    x = _operand(node, op)
    return x if x and _is_zeros(node.args[1]) and _kind(node) == _kind(x) else None


def _kind(node: fx.Node) -> Any:
    return value_of(node).dtype, strides.formulas(value_of(node).shape)


def _find_one_end(node: Any) -> None:
    """max(−min(min x, 0), max(max x, 0)), from which a symmetric scale comes, is max|x|."""
    low = _beside_zero(_operand(node.args[0], aten.neg.default), aten.minimum.default)
    high = _beside_zero(node.args[1], aten.maximum.default)
    if (rows := _rows(low, aten.amin.default)) and rows == _rows(high, aten.amax.default):
        node.target, node.args = ranges.largest, rows


def _compare_as_integers(high: fx.Node) -> None:
    """That needs no test for NaN, which is most of the work on a short group."""
    if not (rows := _rows(high, aten.amax.default)):
        return
    x, keepdim = rows
    if (signed := _operand(x, aten.abs.default)) and value_of(signed).dtype in _FLOATS:
        high.target, high.args, high.kwargs = ranges.largest, (signed, keepdim), {}
    elif low := next((user for user in x.users if _rows(user, aten.amin.default) == rows), None):
        both = _add(min(low, high), ranges.extremes, *rows)
        for position, end in enumerate((low, high)):
            end.replace_all_uses_with(_add(end, operator.getitem, both, position))


def _multiply_before_norm(quotient: Any) -> None:
    """A convolution whose weight was scaled has its output divided by the factor, and normalised.

    If only the norm reads the quotient, its last bit cannot be seen. Division bounds these kernels.
    """
    x, factor = quotient.args
    if not isinstance(x, fx.Node) or not isinstance(factor, fx.Node):
        return
    if any(getattr(value_of(node), "dtype", None) is not torch.float32 for node in (x, factor)):
        return
    again = [user for user in quotient.users if _is_gradient_of(user, factor)]
    readers = [user for user in quotient.users if user not in again]
    if len(readers) == 1 and readers[0].target is aten.add.Tensor:  # The convolution's bias.
        readers = list(readers[0].users)
    if (
        readers
        and all(user.target in _NORMS for user in readers)
        and byte_count(factor) < byte_count(x)
    ):
        gradients = [
            user
            for user in factor.users
            if _is_gradient_of(user, factor)
            and _operand(_operand(user.args[0], operator.getitem), batch_norm.gradients)
        ]
        for node in (quotient, *again, *gradients):
            node.target = ranges.unscale


def _is_gradient_of(node: fx.Node, factor: fx.Node) -> bool:
    """Whether it divides by the factor in the backward pass."""
    is_late = node.meta.get("partitioner_tag") == "is_backward"
    return is_late and node.target is aten.div.Tensor and node.args[1] is factor


def _observe_before_norm(observer: Any) -> None:
    """Each rounding of a batch norm and a ReLU is monotonic, so extremes map to extremes.

    Those of the norm's input are found in the pass for its moments, and observing adds no pass.
    """
    chain = [observer.args[0]]
    while (
        chain[0].target in _MONOTONIC and len(chain[0].all_input_nodes) == 1 and not chain[0].kwargs
    ):
        chain.insert(0, chain[0].args[0])
    x = _operand(chain[0], batch_norm.normalise)
    is_by_tensor = observer.args[-2] is None
    if x and is_by_tensor and any(user.target is batch_norm.moments for user in x.users):
        dims = [0, *range(2, value_of(x).ndim)]
        ends = [_add(observer, op, x, dims, True) for op in (aten.amin.default, aten.amax.default)]
        image = add_node(observer, aten.cat.default, (ends,), torch.cat([*map(value_of, ends)]))
        for step in chain:
            image = _add(observer, step.target, image, *step.args[1:])
        observer.update_arg(0, image)
