"""The gradient of a depthwise convolution's weight, which is a reduction and not a product."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from te_ops._frontend.values import shape_of
from te_ops._symbolic.size import divides
from te_ops.torch._backend.lowerings.positions import Point, load, tabulate
from te_ops.torch._backend.lowerings.reductions import total
from te_ops.torch._backend.lowerings.scalar import Scalar, where
from te_ops.torch._backend.lowerings.stages import stored, widen
from te_ops.torch._backend.lowerings.table import Kind, Result, aten, lowers, primitive
from te_ops.torch._backend.lowerings.windows import sliding

if TYPE_CHECKING:
    from tvm.te import Tensor

#: How many columns of dy a term may span, best first.
_SPANS = (4, 3, 2, 5, 7, 1)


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
    """Each column of the weight is a sum of its own, and a term spans a few columns of dy.

    The sums share a pass, in which neighbouring products share their loads.
    """
    dy, x, rank = widen(stored(dy)), widen(stored(x)), len(size)
    windows = sliding(rank, size, *settings)
    images, channels, *plane, width = shape_of(dy)
    span = next(n for n in _SPANS if divides(n, width))

    def factors(at: Point, column: int, step: int) -> tuple[Scalar, Scalar]:
        image, *rest, stretch, channel = at
        offsets: list[Scalar | int] = [*rest[: rank - 1], column]
        places = [*rest[rank - 1 :], stretch * span + step]
        axes = zip(windows, places, offsets, shape_of(x)[2:], strict=True)
        taps = [w.tap(place, offset * w.dilation, length) for w, place, offset, length in axes]
        exists = functools.reduce(operator.and_, (tap.exists for tap in taps))
        element = load(x, [image, channel, *(tap.position for tap in taps)])
        return load(dy, [image, channel, *places]), where(exists, element, 0)

    def term(column: int, at: Point) -> Scalar:
        result = operator.mul(*factors(at, column, 0))
        for step in range(1, span):
            result = Scalar.times_plus(*factors(at, column, step), result)
        return result

    shape = [images, *size[:-1], *plane, width // span, channels]
    terms = (tabulate(shape, functools.partial(term, j), "term") for j in range(size[-1]))
    sums = [total(t, [0, *range(rank, 2 * rank)], keepdim=False) for t in terms]

    def element(at: Point) -> Scalar:
        result, *others = (load(column, [*at[2:-1], at[0]]) for column in sums)
        for column, other in enumerate(others, 1):
            result = where(at[-1].equals(column), other, result)
        return result

    return tabulate(out.shape, element, "weight_gradient")
