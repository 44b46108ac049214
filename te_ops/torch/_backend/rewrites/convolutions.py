"""How PyTorch's convolutions are best called: in which layout, and for which part of the work."""

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx

from te_ops.torch._backend.graphs import aliases, nodes, strides
from te_ops.torch._backend.graphs.editing import add_node, arguments
from te_ops.torch._backend.graphs.nodes import value_of
from te_ops.torch._backend.graphs.sizes import Sizes
from te_ops.torch._backend.graphs.strides import Order
from te_ops.torch._backend.graphs.support import why_not
from te_ops.torch._backend.lowerings import LOWERINGS
from te_ops.torch._backend.lowerings.depthwise import depthwise_weight_gradient
from te_ops.torch._core.tensor_checks import present_value

aten = torch.ops.aten

FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default
#: How many of an op's first arguments have a layout. The input and the weight are the last two.
OPERANDS: dict[Any, int] = {FORWARD: 2, BACKWARD: 3}
#: The positions of the stride, padding, dilation, transposed, output padding and groups.
_SETTINGS: dict[Any, slice] = {FORWARD: slice(3, 9), BACKWARD: slice(4, 10)}
#: A kernel this wide that steps by its width embeds patches, which is no faster on channels last.
_PATCH_WIDTH = 8
#: With a weight this many times the size of the images, much of the time goes to packing it, which
#: oneDNN does faster from a contiguous one.
_HEAVY = 12
#: oneDNN has no kernel of its own for the gradient of a wider depthwise weight, or a 3-d one.
_WIDEST_DEPTHWISE = 3


def best_order(node: fx.Node) -> Order | None:
    """For all its tensors, or None to leave them. A convolution and its gradient agree."""
    *gradient, x, weight = map(value_of, arguments(node)[: OPERANDS[node.target]])
    y = gradient[0] if gradient else value_of(node)
    if not all(map(strides.is_plain, (x, weight, y))) or x.ndim not in (4, 5):
        return None
    stride, *_, groups = arguments(node)[_SETTINGS[node.target]]
    _, depth, *window = map(present_value, weight.shape)
    first, last = tuple(range(x.ndim)), strides.channels_last(x.ndim)
    if x.is_cuda:
        # cuDNN's tensor cores take channels last, but its grouped kernels for that can be slow.
        return last if x.element_size() == 2 and (groups == 1 or depth == 1) else None
    if not x.is_cpu or not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return None
    if window == list(stride) and min(window) >= _PATCH_WIDTH:
        return None
    # On small planes, converting a weight and its gradient takes longer than it saves.
    heft = _count(weight) / (_count(x) + _count(y)) if depth > 1 and max(window) > 1 else 0
    if not strides.has_order(weight, last):
        return first if heft > 1 else last
    is_computed = aliases.root_of(arguments(node)[OPERANDS[node.target] - 1]).target in LOWERINGS
    return first if is_computed and heft > _HEAVY else last


def fold_pads(graph: fx.Graph) -> None:
    """Let 2-d convolutions pad their own inputs with zeros, and so skip the gradient's crop too."""
    pads = graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default)
    # Whoever else has the unpadded tensor may write to it before the backward pass.
    shared = aliases.given(graph) | aliases.exposed(graph) if pads else set()
    for pad in pads:
        source, margins = aliases.base_of(pad), _margins(pad)
        if margins is None or nodes.storages(source) & shared:
            continue
        if not all(_can_pad(user, pad, margins) for user in pad.users):
            continue
        for user in pad.replace_all_uses_with(source):
            position = _SETTINGS[user.target].start + 1
            user.update_arg(position, [*map(operator.add, arguments(user)[position], margins)])
            for dx in _items(user, 0):
                for crop in list(dx.users):
                    dx.meta["val"] = value_of(crop)
                    crop.replace_all_uses_with(dx)
                user.meta["val"] = (value_of(dx), *value_of(user)[1:])


def take_sums_from_gradients(graph: fx.Graph) -> None:
    """Compute in regions the gradients that are only sums over dy, and that PyTorch is slow at."""
    sizes = Sizes(graph)
    for node in graph.find_nodes(op="call_function", target=BACKWARD):
        dy, mask, values = arguments(node)[0], list(arguments(node)[-1]), list(value_of(node))
        if not strides.is_plain(value_of(dy)):
            continue
        axes = [0, *range(2, value_of(dy).ndim)]
        calls: dict[int, tuple[Any, Any]] = {2: (aten.sum.dim_IntList, (dy, axes))}
        if operands := _slow_depthwise_arguments(node):
            calls[1] = depthwise_weight_gradient, operands
        for position, call in calls.items():
            if not (items := _items(node, position)) or not mask[position]:
                continue
            if not why_not(ours := add_node(node, *call, values[position]), sizes):
                for item in items:
                    item.replace_all_uses_with(ours)
                mask[position], values[position] = False, None
        node.args, node.meta["val"] = (*arguments(node)[:-1], mask), tuple(values)


def _margins(pad: fx.Node) -> list[int] | None:
    """Of rows and of columns, if it adds as many zeros on each side, and keeps the layout."""
    _, amounts, *fill = arguments(pad)
    x, y = value_of(aliases.base_of(pad)), value_of(pad)
    if any(fill) or len(amounts) != 4 or not all(type(n) is int and n >= 0 for n in amounts):
        return None
    if not strides.is_plain(x) or x.ndim != 4 or strides.long_axes(x) != strides.long_axes(y):
        return None
    left, right, top, bottom = amounts
    is_even = (left, top) == (right, bottom)
    return [top, left] if is_even and strides.has_order(x, strides.order_of(y)) else None


def _can_pad(node: fx.Node, pad: fx.Node, margins: list[int]) -> bool:
    """Whether it is a convolution of the padded tensor, or the gradient of one, cropped."""
    if node.target not in OPERANDS:
        return False
    *_, x, weight = arguments(node)[: OPERANDS[node.target]]
    _, padding, _, transposed, *_ = arguments(node)[_SETTINGS[node.target]]
    if x is not pad or node.args.count(pad) > 1 or transposed or len(padding) != 2:
        return False
    axes = zip(padding, margins, value_of(weight).shape[2:], strict=True)
    if not all(type(own) is int and own + more < present_value(n) for own, more, n in axes):
        return False
    crop = [-amount for amount in arguments(pad)[1]]
    readers = (reader for dx in _items(node, 0) for reader in dx.users)
    return all(reader.target is pad.target and reader.args[1] == crop for reader in readers)


def _slow_depthwise_arguments(node: fx.Node) -> tuple[Any, ...] | None:
    dy, x, weight = arguments(node)[:3]
    stride, padding, dilation, transposed, _, groups = arguments(node)[_SETTINGS[BACKWARD]]
    channels, depth, *size = value_of(weight).shape
    settings = [*size, *stride, *padding, *dilation, channels, depth, groups]
    if transposed or not all(type(n) is int for n in settings) or (channels, depth) != (groups, 1):
        return None
    image, last = value_of(x), strides.channels_last(len(size) + 2)
    if not (image.is_cpu and groups > 1 and len(size) > 1 and strides.has_order(image, last)):
        return None
    is_slow = size[-1] > _WIDEST_DEPTHWISE or len(size) == 3
    return (dy, x, size, stride, padding, dilation) if is_slow else None


def _items(node: fx.Node, position: int) -> list[fx.Node]:
    return [user for user in node.users if nodes.is_item(user) and arguments(user)[1] == position]


def _count(x: Tensor) -> int:
    return math.prod(map(present_value, x.shape))
