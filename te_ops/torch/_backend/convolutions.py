"""How PyTorch's convolutions are best called: in which layout, and for which part of the work."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from te_ops.torch._backend import strides
from te_ops.torch._backend.nodes import value_of
from te_ops.torch._backend.strides import Order
from te_ops.torch._core.tensor_checks import present_value

aten = torch.ops.aten

FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default
#: How many of an op's first arguments have a layout. The input and the weight are the last two.
OPERANDS: dict[Any, int] = {FORWARD: 2, BACKWARD: 3}
#: The positions of the stride, padding, dilation, transposed, output padding and groups.
_SETTINGS: dict[Any, slice] = {FORWARD: slice(3, 9), BACKWARD: slice(4, 10)}
#: A kernel this wide that steps by its width embeds patches, which is no faster on channels last.
_PATCH_WIDTH = 8


def best_order(node: fx.Node) -> Order | None:
    """For all its tensors, or None to leave them. A convolution and its gradient agree."""
    *gradient, x, weight = map(value_of, node.args[: OPERANDS[node.target]])
    y = gradient[0] if gradient else value_of(node)
    if not all(map(strides.is_plain, (x, weight, y))) or x.ndim not in (4, 5):
        return None
    stride, *_, groups = node.args[_SETTINGS[node.target]]
    _, depth, *window = map(present_value, weight.shape)
    last = strides.channels_last(x.ndim)
    if x.is_cuda:
        # cuDNN's tensor cores take channels last, but its grouped kernels for that can be slow.
        return last if x.element_size() == 2 and (groups == 1 or depth == 1) else None
    if not x.is_cpu or not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return None
    if window == list(stride) and min(window) >= _PATCH_WIDTH:
        return None
    # On small planes, converting a weight and its gradient takes longer than it saves.
    if not strides.has_order(weight, last) and _count(weight) > _count(x) + _count(y):
        return tuple(range(x.ndim))
    return last


def _count(x: Tensor) -> int:
    return math.prod(map(present_value, x.shape))
