"""Rewrites around a batch norm that quantisation-aware training has folded into a convolution:

    fake_quantize(relu(batch_norm(convolution(x, weight·factor) / factor + bias)))

They leave two passes in each direction, as a plain batch norm has, and no division in them.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from te_ops.torch._backend.graphs import aliases, strides
from te_ops.torch._backend.graphs.editing import add_call, add_node, operand_of
from te_ops.torch._backend.graphs.nodes import value_of
from te_ops.torch._backend.lowerings import batch_norm, quantizers, ranges

aten = torch.ops.aten

_NORMS = (batch_norm.moments, batch_norm.normalise, batch_norm.gradients)
_MONOTONIC = (aten.relu.default, aten.hardtanh.default, aten.clamp.default)


def multiply_before_norm(quotient: Any) -> None:
    """If only the norm reads the quotient, its last bit cannot be seen."""
    x, factor = quotient.args
    if not _is_by_channel(factor, x):
        return
    late = [
        user
        for user in factor.users
        if operand_of(user, aten.div.Tensor) and user.args[1] is factor
        if aliases.is_traced_in_backward(user)
    ]
    normalised, readers = quotient, [user for user in quotient.users if user not in late]
    if len(readers) == 1 and operand_of(readers[0], aten.add.Tensor) is quotient:
        if not _is_by_channel(readers[0].args[1], x):
            return
        normalised, readers = readers[0], list(readers[0].users)
    if not readers or any(user.target not in _NORMS for user in readers):
        return
    quotient.target = ranges.unscale
    for node in late:
        if node.args[0] is quotient:
            node.target = ranges.unscale
            _shorten_factor_gradient(node, normalised)
        elif operand_of(node.args[0], operator.getitem) in readers:
            node.target = ranges.unscale


def _is_by_channel(vector: Any, x: Any) -> bool:
    """Whether both are float32, and the first has one value for each channel of the second."""
    vector, x = (value_of(node) if isinstance(node, fx.Node) else None for node in (vector, x))
    if not all(isinstance(value, Tensor) and value.dtype is torch.float32 for value in (vector, x)):
        return False
    due = [n if axis == 1 else 1 for axis, n in enumerate(x.shape)]
    return x.ndim > 1 and strides.formulas(vector.shape) == strides.formulas(due)


def _shorten_factor_gradient(slope: Any, u: fx.Node) -> None:
    """The norm of u = x/factor hardly depends on the factor. All but epsilon's part cancels:

    Σ −du·u/factor = −weight·dweight·eps·rstd²/factor
    """
    factor = slope.args[1]
    for term in list(slope.users):
        du = operand_of(operand_of(term, aten.mul.Tensor), aten.neg.default)
        gradients = operand_of(du, operator.getitem)
        if not operand_of(gradients, batch_norm.gradients) or du.args[1] != 0:
            continue
        _, x, weight, _, rstd, is_training = gradients.args
        if x is not u or not is_training or weight is None or (eps := _eps_of(rstd, u)) is None:
            continue
        for total in list(term.users):
            if operand_of(total, aten.sum.dim_IntList) and _is_by_channel(total, u):
                result = add_call(total, operator.getitem, gradients, 1)
                for multiplier in (weight, rstd, rstd, -eps):
                    result = add_call(total, aten.mul.Tensor, result, multiplier)
                shape = [-1 if axis == 1 else 1 for axis in range(value_of(u).ndim)]
                result = add_call(total, aten.view.default, result, shape)
                total.replace_all_uses_with(add_call(total, aten.div.Tensor, result, factor))


def _eps_of(rstd: fx.Node, u: fx.Node) -> float | None:
    """If the node is rsqrt(variance(u) + eps)."""
    total = operand_of(aliases.root_of(rstd), aten.rsqrt.default)
    moments = operand_of(operand_of(total, aten.add.Tensor), operator.getitem)
    is_known = operand_of(moments, batch_norm.moments) is u and type(total.args[1]) is float
    return total.args[1] if is_known else None


def observe_before_norm(images: dict[fx.Node, Any], observer: Any) -> None:
    """Each rounding of a batch norm and a ReLU is monotonic, so extremes map to extremes.

    Those of the norm's input are found in the pass for its moments, and observing adds no pass.
    `images` has, for each node so far, a small tensor with the same extremes, if there is one.
    """

    def image_of(node: Any) -> Any:
        if node not in images:
            images[node] = None if node.kwargs else find(node)
        return images[node]

    def find(node: Any) -> Any:
        if x := operand_of(node, batch_norm.normalise):
            if operand_of(operand_of(node.args[3], operator.getitem), batch_norm.moments) is not x:
                return None
            dims = [0, *range(2, value_of(x).ndim)]
            ends = [add_call(observer, op.default, x, dims, True) for op in (aten.amin, aten.amax)]
            both = add_node(observer, aten.cat.default, (ends,), torch.cat([*map(value_of, ends)]))
            return add_call(observer, node.target, both, *node.args[1:])
        if adds_margins(node):
            source = image_of(node.args[0])
            return source and add_call(observer, node.target, source, [0, 1], *node.args[2:])
        source = _is_monotonic(node) and image_of(node.args[0])
        return source and add_call(observer, node.target, source, *node.args[1:])

    if observer.args[-2] is None and (image := image_of(observer.args[0])):
        observer.update_arg(0, image)


def adds_margins(node: Any) -> bool:
    """Whether it pads with a constant, and crops nothing."""
    amounts = node.args[1] if operand_of(node, aten.constant_pad_nd.default) else ()
    return all(type(n) is int and n >= 0 for n in amounts) and any(amounts)


def _is_monotonic(node: Any) -> bool:
    if node.target is quantizers.fake_quantize:
        return node.args[4] is None  # One grid for all the channels.
    return node.target in _MONOTONIC and len(node.all_input_nodes) == 1
