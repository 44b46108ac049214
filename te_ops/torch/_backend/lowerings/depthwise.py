"""The gradient of a depthwise convolution's weight, which is a reduction and not a product."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from te_ops._frontend.values import shape_of
from te_ops.torch._backend.lowerings.positions import Point, load, tabulate
from te_ops.torch._backend.lowerings.reductions import total
from te_ops.torch._backend.lowerings.scalar import Scalar, where
from te_ops.torch._backend.lowerings.stages import widen
from te_ops.torch._backend.lowerings.table import Kind, Result, aten, lowers, primitive
from te_ops.torch._backend.lowerings.windows import sliding

if TYPE_CHECKING:
    from tvm.te import Tensor


@primitive(
    "depthwise_weight_gradient(Tensor dy, Tensor x, int[] size, int[] stride, int[] padding,"
    " int[] dilation) -> Tensor"
)
def depthwise_weight_gradient(dy: Any, x: Any, size: Sequence[int], *settings: Any) -> torch.Tensor:
    channels = x.shape[1]
    weight, mask = x.new_empty(channels, 1, *size), [False, True, False]
    arguments = (*settings, False, [0] * len(size), channels, mask)
    return aten.convolution_backward(dy, x, weight, None, *arguments)[1]


@lowers(depthwise_weight_gradient, kind=Kind.REDUCTION)
def _gradient(out: Result, dy: Tensor, x: Tensor, size: Sequence[int], *settings: Any) -> Tensor:
    """Each image is summed by itself first, so that it stays in the cache for all the taps."""
    dy, x, rank = widen(dy), widen(x), len(size)
    windows = sliding(rank, size, *settings)
    images, channels, *plane = shape_of(dy)

    def term(at: Point) -> Scalar:
        image, offsets, places, channel = at[0], at[1 : 1 + rank], at[1 + rank : -1], at[-1]
        axes = zip(windows, places, offsets, shape_of(x)[2:], strict=True)
        taps = [w.tap(place, offset * w.dilation, length) for w, place, offset, length in axes]
        exists = functools.reduce(operator.and_, (tap.exists for tap in taps))
        element = load(x, [image, channel, *(tap.position for tap in taps)])
        return where(exists, load(dy, [image, channel, *places]) * element, 0)

    terms = tabulate([images, *size, *plane, channels], term, "term")
    by_image = total(terms, range(1 + rank, 1 + 2 * rank), keepdim=False)
    sums = total(by_image, [0], keepdim=False)
    return tabulate(out.shape, lambda at: load(sums, [*at[2:], at[0]]), "weight_gradient")
