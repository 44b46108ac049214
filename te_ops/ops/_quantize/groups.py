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
from te_ops.ops._core.common import cast, compute_dtype, filled, masked, number, select, widen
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


def extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    """min x and max x, as constants. If x has a NaN, at least one of them is NaN."""
    keys = _in_order(_bits(x))
    low, high = (_in_order(find(keys, axis=-1, keepdims=True)) for find in (topi.min, topi.max))
    return _value(low, x), _value(high, x)


def largest(x: Tensor) -> Tensor:
    """max|x|, as a constant."""
    bits = _bits(x)
    return _value(topi.max(topi.bitwise_and(bits, _all_but_sign(bits)), -1, keepdims=True), x)


def _bits(x: Tensor) -> Tensor:
    """Integers compare faster than floats: they need no widening, and no test for NaN."""
    return topi.reinterpret(stop_gradient(x), f"int{8 * ITEMSIZE[dtype_of(x)]}")


def _value(bits: Tensor, model: Tensor) -> Tensor:
    return stop_gradient(widen(topi.reinterpret(bits, dtype_of(model))))


def _in_order(bits: Tensor) -> Tensor:
    """Integers that are ordered as the floats are, with NaN at either end. It undoes itself."""
    sign = topi.right_shift(bits, number(8 * ITEMSIZE[dtype_of(bits)] - 1, bits))
    return topi.bitwise_xor(bits, topi.bitwise_and(sign, _all_but_sign(bits)))


def _all_but_sign(bits: Tensor) -> Any:
    return number(2 ** (8 * ITEMSIZE[dtype_of(bits)] - 1) - 1, bits)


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

    As there, the other elements get its product with 0, so a NaN reaches the whole group.
    """
    is_extreme = topi.equal(widen(x), extreme)
    ties = total(cast(is_extreme, compute_dtype(x)))
    share = rounded(widen(dextreme) / ties, dtype_of(dextreme))
    return select(is_extreme, share, share * filled(0, share))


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
