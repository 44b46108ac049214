"""Pads, and their gradients. A negative amount crops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from te_ops._frontend.values import shape_of
from te_ops.torch._backend.lowerings.positions import Point, load, tabulate, within
from te_ops.torch._backend.lowerings.scalar import Scalar, where
from te_ops.torch._backend.lowerings.table import Result, aten, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor


def _before(x: Tensor, pad: Sequence[int]) -> dict[int, int]:
    """The amount before each padded axis. ATen gives pairs, the last axis's first."""
    return {x.ndim - 1 - place: amount for place, amount in enumerate(pad[::2])}


@lowers(aten.constant_pad_nd.default)
def _constant_pad(out: Result, x: Tensor, pad: Sequence[int], value: Any) -> Tensor:
    before, shape = _before(x, pad), shape_of(x)

    def element(at: Point) -> Scalar:
        source = [i - before.get(axis, 0) for axis, i in enumerate(at)]
        inside = (within(source[axis], shape[axis]) for axis in sorted(before))
        return where(functools.reduce(operator.and_, inside), load(x, source), value)

    return tabulate(out.shape, element, "pad") if pad else x
