"""Max pooling. Backward reads a byte for each window, which says where in it the maximum was.

The byte is the distances from the window's start along each axis, as the digits of one number.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from te_ops._frontend.values import dtype_of, shape_of
from te_ops._torch_internals.backend import statically_known_true
from te_ops.torch._backend.lowerings.positions import Point, integer, load, tabulate
from te_ops.torch._backend.lowerings.scalar import Scalar, number, where
from te_ops.torch._backend.lowerings.stages import cast, elementwise, stored, widen
from te_ops.torch._backend.lowerings.table import (
    Kind,
    Result,
    aten,
    decomposes_unless,
    lowers,
    primitive,
)
from te_ops.torch._backend.lowerings.windows import (
    Sliding,
    combinations,
    joined,
    sliding,
    why_not_written_out,
)
from te_ops.torch._core.tensor_checks import present_value

if TYPE_CHECKING:
    from tvm.te import Tensor

_FORWARD = {2: aten.max_pool2d_with_indices.default, 3: aten.max_pool3d_with_indices.default}
_BACKWARD = {
    2: aten.max_pool2d_with_indices_backward.default,
    3: aten.max_pool3d_with_indices_backward.default,
}
_WINDOW = "int[] size, int[] stride, int[] padding, int[] dilation, bool ceil_mode"


def _windows(geometry: Sequence[Any]) -> list[Sliding]:
    return sliding(len(geometry[0]), *geometry[:4])


def _encoded(windows: Sequence[Sliding], distances: Sequence[Any]) -> Any:
    code = 0
    for window, distance in zip(windows, distances, strict=True):
        code = code * window.reach + distance
    return code


def _decoded(windows: Sequence[Sliding], code: Any, at: Sequence[Any], shape: Sequence[int]) -> Any:
    """ATen's index, which counts the elements of a plane. For `Scalar`s and PyTorch's tensors."""
    index, step = 0, 1
    for axis in range(-1, -1 - len(windows), -1):
        window = windows[axis]
        index = index + (window.start(at[axis]) + code % window.reach) * step
        code, step = code // window.reach, step * shape[axis]
    return index


def _grid(x: torch.Tensor, rank: int) -> list[Any]:
    ranges = (torch.arange(n, device=x.device) for n in x.shape[-rank:])
    return [indices.view(-1, *[1] * (rank - 1 - axis)) for axis, indices in enumerate(ranges)]


def _fake_max_pool(x: torch.Tensor, *geometry: Any) -> tuple[torch.Tensor, torch.Tensor]:
    values, _ = _FORWARD[len(geometry[0])](x, *geometry)
    return values, torch.empty_like(values, dtype=torch.uint8)


@primitive(f"max_pool(Tensor x, {_WINDOW}) -> (Tensor, Tensor)", fake=_fake_max_pool)
def max_pool(x: torch.Tensor, *geometry: Any) -> tuple[torch.Tensor, torch.Tensor]:
    windows = _windows(geometry)
    values, rest = _FORWARD[len(windows)](x, *geometry)
    offsets = torch.empty_like(rest, dtype=torch.uint8)
    distances: list[torch.Tensor] = []
    for axis, at in reversed([*enumerate(_grid(rest, len(windows)), -len(windows))]):
        distances.insert(0, rest % x.shape[axis] - windows[axis].start(at))
        rest = rest // x.shape[axis]
    return values, offsets.copy_(_encoded(windows, distances))


@primitive(
    f"max_pool_indices(Tensor offsets, SymInt[] shape, {_WINDOW}) -> Tensor",
    fake=lambda offsets, *_: offsets.long(),
)
def max_pool_indices(offsets: torch.Tensor, shape: Sequence[int], *geometry: Any) -> torch.Tensor:
    windows, indices = _windows(geometry), offsets.long()
    return indices.copy_(_decoded(windows, indices, _grid(offsets, len(windows)), shape))


@primitive(
    f"max_pool_backward(Tensor dy, bool channels_last, Tensor offsets, SymInt[] shape, {_WINDOW})"
    " -> Tensor"
)
def max_pool_backward(
    dy: torch.Tensor, channels_last: bool, offsets: torch.Tensor, shape: Any, *geometry: Any
) -> torch.Tensor:
    rank, indices = len(geometry[0]), max_pool_indices(offsets, shape, *geometry)
    order = [*range(len(shape))]
    if channels_last:
        order.append(order.pop(-rank - 1))
    x = torch.empty_permuted(shape, order, dtype=dy.dtype, device=dy.device)
    return _BACKWARD[rank](dy, x, *geometry, indices)


def _max_pool_with_indices(rank: int) -> None:
    def given(
        size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
    ) -> tuple[list[Sliding], bool]:
        return sliding(rank, size, stride, padding, dilation), ceil_mode

    def why_not(x: torch.Tensor, *arguments: Any) -> str | None:
        windows, _ = given(*arguments)
        if not x.is_floating_point():
            return "it pools integers"
        if reason := why_not_written_out(windows):
            return reason
        if math.prod(window.reach for window in windows) > 256:
            return "a place in its window does not fit a byte"
        sizes = zip(windows, x.shape[-rank:], strict=True)
        may_miss = any(
            w.dilation > 1 and not statically_known_true(n >= w.dilation) for w, n in sizes
        )
        return "a window may step over all the elements" if may_miss else None

    @decomposes_unless(_FORWARD[rank], why_not)
    def with_offsets(x: torch.Tensor, *arguments: Any) -> Any:
        windows, ceil_mode = given(*arguments)
        geometry = *map(list, zip(*windows, strict=True)), ceil_mode
        values, offsets = max_pool(x, *geometry)
        return values, max_pool_indices(offsets, x.shape, *geometry)

    # `read_offsets_in_backward` replaces each call that a region could hold.
    decomposes_unless(_BACKWARD[rank], lambda *_: "its indices are PyTorch's")(_BACKWARD[rank])


_max_pool_with_indices(2)
_max_pool_with_indices(3)


def read_offsets_in_backward(graph: fx.Graph) -> None:
    """Let each pool's gradient skip the indices. ATen's op takes any, so their source counts."""
    for rank, op in _BACKWARD.items():
        for node in graph.find_nodes(op="call_function", target=op):
            dy, _, *geometry, _, indices = node.args
            while indices.target in (aten.alias.default, aten.detach.default):
                indices = indices.args[0]
            if indices.target is not max_pool_indices:
                continue
            if sliding(rank, *geometry) == _windows(indices.args[2:]):
                channels_last = present_value(node.meta["val"].stride(-1)) != 1
                node.target, node.args = max_pool_backward, (dy, channels_last, *indices.args)


@lowers(max_pool, kind=Kind.REDUCTION)
def _max_pool(outs: Sequence[Result], x: Tensor, *geometry: Any) -> tuple[Tensor, Tensor]:
    """The first of equal maxima wins, and the last NaN. So the window is searched backwards."""
    x, windows, shape = widen(x), _windows(geometry), outs[0].shape

    def step(best: Tensor, offset: Tensor, distances: Sequence[int]) -> tuple[Tensor, Tensor]:
        def tap(at: Point) -> tuple[Point, Scalar, Any]:
            axes = range(-len(windows), 0)
            return joined(at, [windows[a].tap(at[a], distances[a], shape_of(x)[a]) for a in axes])

        def element(at: Point) -> Scalar:
            point, exists, _ = tap(at)
            return where(exists, load(x, point), -math.inf)

        def is_better(at: Point) -> Scalar:
            new, old = load(candidate, at), load(best, at)
            return tap(at)[1] & old.equals(old) & ~(new < old)

        candidate = tabulate(shape, element, "tap")
        wins, code = tabulate(shape, is_better, "wins"), _encoded(windows, distances)
        return elementwise(where, wins, candidate, best), elementwise(where, wins, code, offset)

    best = tabulate(shape, lambda at: number(-math.inf, dtype_of(x)), "best")
    offset = tabulate(shape, lambda at: number(0, "int32"), "offset")
    for distances in itertools.product(*(window.distances[::-1] for window in windows)):
        best, offset = step(best, offset, distances)
    return stored(cast(best, outs[0].dtype)), offset


@lowers(max_pool_indices)
def _indices(out: Result, offsets: Tensor, shape: Sequence[int], *geometry: Any) -> Tensor:
    def element(at: Point) -> Scalar:
        return _decoded(_windows(geometry), integer(load(offsets, at)), at, shape)

    return tabulate(out.shape, element, "indices")


@lowers(max_pool_backward)
def _gradient(
    out: Result, dy: Tensor, channels_last: bool, offsets: Tensor, shape: Any, *geometry: Any
) -> Tensor:
    dy, windows = widen(dy), _windows(geometry)

    def total(at: Point) -> Scalar:
        last, terms = range(-len(windows), 0), []
        axes = [windows[a].holders(at[a], out.shape[a], shape_of(dy)[a]) for a in last]
        for point, exists, distances in combinations(at, axes):
            is_maximum = load(offsets, point).equals(_encoded(windows, distances).to("uint8"))
            terms.append(where(exists, where(is_maximum, load(dy, point), 0), 0))
        return functools.reduce(operator.add, terms) + 0  # Eager's sum starts at +0.

    return tabulate(out.shape, total, "max_pool_gradient")
