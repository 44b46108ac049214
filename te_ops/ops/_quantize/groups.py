"""Shared by torchao's quantisers: groups along the last axis, and the gradient of their ranges."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from te_ops._errors import BadValue
from te_ops._frontend.values import dtype_of, shape_of
from te_ops._spec import ITEMSIZE
from te_ops._symbolic.size import fix
from te_ops.lang import const, stop_gradient, te, topi
from te_ops.ops._core.checks import check_floats, check_integer, check_rank
from te_ops.ops._core.common import cast, compute_dtype, filled, masked, number, widen
from te_ops.ops._core.samples import Draw, Workload, workloads

if TYPE_CHECKING:
    import numpy as np
    from tvm.te import Tensor


@dataclass(frozen=True)
class RowGroups:
    """Runs of `size` elements along the last axis, or with no size whole rows.

    Once a tensor is `split`, its last axis is a group. A value for each group has 1 there.
    """

    shape: tuple[int, ...]
    size: int | None

    @classmethod
    def of(cls, x: Tensor, group_size: int | None, name: str = "x") -> RowGroups:
        check_floats(**{name: x})
        check_rank(1, **{name: x})
        *rows, length = shape = shape_of(x)
        if group_size is None:
            if not length:
                raise BadValue(f"the rows of {name} must not be empty, got shape {shape}")
            return cls(shape, None)
        check_integer(1, group_size=group_size)
        length = fix(length, "a row is cut into groups")
        if length % group_size:
            raise BadValue(
                f"the last axis of {name} must be a multiple of the group_size, {group_size}, "
                f"got shape {shape}"
            )
        return cls((*rows, length), int(group_size))

    def split(self, x: Tensor) -> Tensor:
        if (size := self.size) is None:
            return x
        shape = _extents(*self.shape[:-1], self.shape[-1] // size, size)
        return te.compute(shape, lambda *i: x(*i[:-2], i[-2] * size + i[-1]), name="groups")

    def join(self, x: Tensor) -> Tensor:
        if (size := self.size) is None:
            return x
        shape = _extents(*self.shape)
        return te.compute(shape, lambda *i: x(*i[:-1], i[-1] // size, i[-1] % size), name="rows")


def _extents(*shape: int) -> list[Any]:
    return [const(n, "int64") for n in shape]


def lowest(x: Tensor) -> Tensor:
    return topi.min(widen(x), axis=-1, keepdims=True)


def highest(x: Tensor) -> Tensor:
    return topi.max(widen(x), axis=-1, keepdims=True)


def largest(x: Tensor) -> Tensor:
    """max|x|, as a constant. The bits of magnitudes are in their order, with NaN last."""
    x, width = stop_gradient(x), 8 * ITEMSIZE[dtype_of(x)]
    bits = topi.reinterpret(x, f"int{width}")
    magnitudes = topi.bitwise_and(bits, number(2 ** (width - 1) - 1, bits))
    most = topi.max(magnitudes, axis=-1, keepdims=True)
    return stop_gradient(widen(topi.reinterpret(most, dtype_of(x))))


def total(x: Tensor) -> Tensor:
    return topi.sum(widen(x), axis=-1, keepdims=True)


def rounded(value: Tensor, dtype: str) -> Tensor:
    """A result as PyTorch's arithmetic in `dtype` leaves it, but still in the compute dtype."""
    return widen(cast(value, dtype))


def at_least(value: Tensor, least: float) -> Tensor:
    return topi.maximum(value, number(least, value))


def within(value: Tensor, low: float, high: float) -> Tensor:
    """Where `torch.clamp` passes the gradient."""
    return topi.logical_and(
        topi.greater_equal(value, number(low, value)), topi.less_equal(value, number(high, value))
    )


def extreme_grad(dextreme: Tensor, x: Tensor, extreme: Tensor) -> Tensor:
    """The gradient of `torch.amax` or `amin`, in the dtype of `dextreme`. Ties share it.

    As there, the mask is a product, so a NaN reaches the whole group.
    """
    ties = cast(topi.equal(widen(x), extreme), compute_dtype(x))
    return rounded(widen(dextreme) / total(ties), dtype_of(dextreme)) * ties


def largest_grad(dlargest: Tensor, x: Tensor, amax: Tensor) -> Tensor:
    """The gradient of `x.abs().amax(-1)`."""
    x, one = widen(x), filled(1, amax)
    zero = number(0, x)
    sign = masked(topi.greater(x, zero), one) - masked(topi.less(x, zero), one)
    return extreme_grad(dlargest, topi.abs(x), amax) * sign


#: A projection and a feed-forward weight, and a batch of tokens.
_SIZES = ((4096, 1, 1, 4096), (8192, 1, 1, 2048), (4, 1, 512, 3072))


def transformer_workloads(*variants: dict[str, Any]) -> tuple[Workload, ...]:
    dtypes = ("float32", "bfloat16")
    return tuple(w for some in variants for w in workloads(_SIZES, ("NHWC",), dtypes, **some))


def draw_rows(draw: Draw, group_size: int | None) -> np.ndarray:
    """A tensor of the workload's size, its rows lengthened to a whole number of groups."""
    *rows, length = draw.shape
    return draw.tensor((*rows, length + -length % (group_size or 1)))
