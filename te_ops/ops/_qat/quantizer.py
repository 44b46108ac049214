"""One call of a PyTorch fake-quantise module, as a part of a larger op.

Its enable flags are tensors that the kernel reads, so that the host never waits for a GPU.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from te_ops._dtypes import INTEGERS
from te_ops.lang import switch, topi
from te_ops.ops._core.common import drop_axis, filled, number, select
from te_ops.ops._quantize.affine_grid import AffineGrid, Groups, Range
from te_ops.ops._quantize.observer import Observer

if TYPE_CHECKING:
    from tvm.te import Tensor


class State(NamedTuple):
    """The module's buffers. One with a fixed grid has None for those of the observer."""

    fake_quant_enabled: Tensor
    observer_enabled: Tensor
    eps: Tensor
    min_val: Tensor
    max_val: Tensor
    scale: Tensor
    zero_point: Tensor


#: What a call writes: the last fields of `State`.
UPDATED = 4


class Rounding(NamedTuple):
    """The scale and zero point that one call used, saved for its gradient.

    A scale of 0 stands for no rounding at all.
    """

    scale: Tensor
    zero_point: Tensor

    def apply(self, groups: Groups, x: Tensor, codes: tuple[int, int]) -> Tensor:
        grid = self._grid(groups, codes)
        return select(_is_off(grid), x, grid.nearest(x))

    def passes_gradient(self, groups: Groups, x: Tensor, codes: tuple[int, int]) -> Tensor:
        grid = self._grid(groups, codes)
        return topi.logical_or(_is_off(grid), grid.holds(x))

    def _grid(self, groups: Groups, codes: tuple[int, int]) -> AffineGrid:
        return AffineGrid(groups.spread(self.scale), groups.spread(self.zero_point), *codes)


def _is_off(grid: AffineGrid) -> Tensor:
    return topi.equal(grid.scale, number(0, grid.scale))


def observe(
    groups: Groups, seen: Range, state: State, observer: Observer, *, skip_nonfinite: bool
) -> tuple[Range, tuple[Tensor, Tensor]]:
    """The module's range, and its scale and zero point, after it has seen data of this range."""
    old = Range(*groups.take(min_val=state.min_val, max_val=state.max_val))
    new = observer.follow(old, seen)
    if skip_nonfinite:
        finite = groups.everywhere(seen.is_finite())
        new = Range(*(select(finite, now, was) for now, was in zip(new, old, strict=True)))
    new = switch(state.observer_enabled, new, old)
    # PyTorch's fused module chooses its grid when it rounds, and the plain one when it observes.
    chooses = state.fake_quant_enabled if observer.fused else state.observer_enabled
    return new, switch(chooses, observer.grid(new, drop_axis(state.eps)), _held(groups, state))


def choose_rounding(
    groups: Groups, seen: Range, state: State, observer: tuple[Any, ...], *, skip_nonfinite: bool
) -> tuple[Rounding, tuple[Tensor | None, ...]]:
    """How to round data of this range, and the buffers to write. `observer` is an `Observer`."""
    if state.min_val is None:
        return rounding(state, *_held(groups, state)), (None,) * UPDATED
    new, grid = observe(groups, seen, state, Observer(*observer), skip_nonfinite=skip_nonfinite)
    return rounding(state, *grid), tuple(map(groups.shaped_like, (*new, *grid), state[-UPDATED:]))


def rounding(state: State, scale: Tensor, zero_point: Tensor) -> Rounding:
    return Rounding(switch(state.fake_quant_enabled, scale, filled(0, scale)), zero_point)


def _held(groups: Groups, state: State) -> tuple[Tensor, Tensor]:
    (zero_point,) = groups.take((*INTEGERS, "float32"), zero_point=state.zero_point)
    return groups.take(scale=state.scale)[0], zero_point
