"""Average pooling, adaptive or not, and the gradient of `unfold`: sums over windows."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from te_ops._frontend.values import shape_of
from te_ops._spec import is_float
from te_ops.torch._backend.lowerings.measured import measures_its_input
from te_ops.torch._backend.lowerings.positions import Point, integer, load, replaced, tabulate
from te_ops.torch._backend.lowerings.scalar import Scalar, where
from te_ops.torch._backend.lowerings.stages import reshape, widen
from te_ops.torch._backend.lowerings.table import Kind, Result, aten, lowers
from te_ops.torch._backend.lowerings.windows import (
    Adaptive,
    Sliding,
    Window,
    combinations,
    sliding,
    why_not_written_out,
)

if TYPE_CHECKING:
    from tvm.te import Tensor

#: From a window's indices to the number by which its sum is divided.
Divisor = Callable[[Point], Scalar]


def _divided(x: Tensor, rank: int, divisor: Divisor) -> Tensor:
    def element(at: Point) -> Scalar:
        value = load(x, at)
        return value / divisor(at[-rank:]).to("int32").to(value.dtype)

    return tabulate(shape_of(x), element, "average")


def _averages(out: Result, x: Tensor, windows: Sequence[Window], divisor: Divisor) -> Tensor:
    x, last = widen(x), range(-len(windows), 0)

    def total(at: Point) -> Scalar:
        axes = [windows[a].elements(at[a], shape_of(x)[a], out.shape[a]) for a in last]
        terms = (where(exists, load(x, point), 0) for point, exists, _ in combinations(at, axes))
        return functools.reduce(operator.add, terms) + 0  # Eager's sum starts at +0.

    return _divided(tabulate(out.shape, total, "window_sum"), len(windows), divisor)


def _gradient(out: Result, dy: Tensor, windows: Sequence[Window], divisor: Divisor) -> Tensor:
    shares, last = _divided(widen(dy), len(windows), divisor), range(-len(windows), 0)

    def total(at: Point) -> Scalar:
        axes = [windows[a].holders(at[a], out.shape[a], shape_of(dy)[a]) for a in last]
        terms = (where(holds, load(shares, point), 0) for point, holds, _ in combinations(at, axes))
        return functools.reduce(operator.add, terms) + 0

    return tabulate(out.shape, total, "window_gradient")


def _sliding_divisor(
    windows: Sequence[Sliding], shape: Sequence[int], counts_padding: bool, given: int | None
) -> Divisor:
    def length(window: Sliding, index: Scalar, extent: int) -> Scalar:
        start, margin = window.start(index), window.padding if counts_padding else 0
        return (start + window.size).minimum(extent + margin) - start.maximum(-margin)

    def divisor(at: Point) -> Scalar:
        lengths = map(length, windows, at, shape[-len(windows) :])
        return integer(given) if given else functools.reduce(operator.mul, lengths)

    return divisor


def _why_not(out: Result, windows: Sequence[Window]) -> str | None:
    return why_not_written_out(windows) if is_float(out.dtype) else "it averages integers"


def _average_pool(rank: int, forward: Any, backward: Any) -> None:
    def unless(out: Result, *arguments: Any) -> str | None:
        return _why_not(out, sliding(rank, *arguments[-6:-3]))

    def parts(x: Tensor, arguments: Sequence[Any]) -> tuple[list[Sliding], Divisor]:
        windows = sliding(rank, *arguments[:3])
        return windows, _sliding_divisor(windows, shape_of(x), *arguments[-2:])

    lowers(forward, kind=Kind.REDUCTION, unless=unless)(
        lambda out, x, *arguments: _averages(out, x, *parts(x, arguments))
    )
    lowers(backward, unless=unless)(
        lambda out, dy, x, *arguments: _gradient(out, dy, *parts(x, arguments))
    )
    measures_its_input(backward)


def _adaptive_pool(rank: int, forward: Any, backward: Any) -> None:
    def parts(shape: Sequence[int], pooled: Sequence[int]) -> tuple[list[Adaptive], Divisor]:
        sizes = [*zip(shape[-rank:], pooled[-rank:], strict=True)]

        def divisor(at: Point) -> Scalar:
            spans = (Adaptive.span(i, *size) for i, size in zip(at, sizes, strict=True))
            return functools.reduce(operator.mul, (end - start for start, end in spans))

        return [Adaptive.of(*size) for size in sizes], divisor

    def why_not(out: Result, shape: Sequence[Any], pooled: Sequence[Any]) -> str | None:
        if any(type(n) is not int for n in (*shape[-rank:], *pooled[-rank:])):
            return "its window varies from call to call"
        return _why_not(out, parts(shape, pooled)[0])

    lowers(forward, kind=Kind.REDUCTION, unless=lambda out, x, size: why_not(out, x.shape, size))(
        lambda out, x, size: _averages(out, x, *parts(shape_of(x), out.shape))
    )
    lowers(backward, unless=lambda out, dy, x: why_not(out, x.shape, dy.shape))(
        lambda out, dy, x: _gradient(out, dy, *parts(out.shape, shape_of(dy)))
    )
    measures_its_input(backward)


_average_pool(2, aten.avg_pool2d.default, aten.avg_pool2d_backward.default)
_average_pool(3, aten.avg_pool3d.default, aten.avg_pool3d_backward.default)
_adaptive_pool(2, aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d_backward.default)
_adaptive_pool(3, aten._adaptive_avg_pool3d.default, aten._adaptive_avg_pool3d_backward.default)


def _overlaps_much(out: Result, dy: Any, shape: Any, dim: int, size: int, step: int) -> str | None:
    if type(size) is not int or type(step) is not int:
        return "its window varies from call to call"
    return why_not_written_out([Sliding(Sliding(size, step).overlap, 1)])


@lowers(aten.unfold_backward.default, unless=_overlaps_much)
def _unfold_backward(out: Result, dy: Tensor, shape: Any, dim: int, size: int, step: int) -> Tensor:
    if math.prod(out.shape) == 1:
        return reshape(dy, out.shape)
    dy, dim = widen(dy), dim % len(out.shape)

    def total(at: Point) -> Scalar:
        terms = (
            where(exists, load(dy, [*replaced(at, dim, window), place]), 0)
            for window, exists, place in Sliding(size, step).holders(at[dim], 0, shape_of(dy)[dim])
        )
        return functools.reduce(operator.add, terms)

    return tabulate(out.shape, total, "unfold_gradient")
