"""The strides of fake tensors. Sizes may be symbolic, and nothing here makes a guard."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from te_ops._spec import dense_strides
from te_ops._torch_internals import hint_of
from te_ops._torch_internals.backend import formula_of
from te_ops.torch._core.tensor_checks import present_value

#: A tensor's axes, from the outermost in memory to the innermost.
Order = tuple[int, ...]


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def formulas(sizes: Sequence[Any]) -> tuple[Any, ...]:
    """Sizes in a form that can be hashed and compared. Equal ones are equal in every call."""
    found = (formula_of(n) if isinstance(n, torch.SymInt) else n for n in sizes)
    return tuple(n if isinstance(n, int) else int(n) if n.is_Integer else n.expand() for n in found)


def geometry(x: Tensor) -> tuple[Any, ...]:
    """Which elements of its storage a tensor is made of."""
    return x.dtype, formulas([*x.shape, *x.stride(), x.storage_offset()])


def is_plain(x: Any) -> TypeGuard[Tensor]:
    """Whether it is a strided tensor with some elements, whose sizes do not depend on data."""
    if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_nested:
        return False
    sizes = (*x.shape, *x.stride(), x.storage_offset())
    if any(isinstance(n, torch.SymInt) and hint_of(n) is None for n in sizes):
        return False
    return 0 not in map(present_value, x.shape)


def order_of(x: Tensor) -> Order:
    """In the call that is being traced."""
    pairs = list(zip(map(present_value, x.stride()), map(present_value, x.shape), strict=True))
    return tuple(sorted(range(x.ndim), key=pairs.__getitem__, reverse=True))


def has_order(x: Tensor, order: Order) -> bool:
    """Whether it is dense in that order, in the call that is being traced."""
    shape = tuple(map(present_value, x.shape))
    axes = zip(shape, x.stride(), dense_strides(shape, order), strict=True)
    return all(n == 1 or present_value(step) == due for n, step, due in axes)


def long_axes(x: Tensor) -> set[int]:
    """Those along which it has more than one element in memory."""
    axes = enumerate(zip(x.shape, x.stride(), strict=True))
    return {axis for axis, (n, step) in axes if present_value(n) > 1 and present_value(step)}


def is_dense(x: Tensor) -> bool:
    return has_order(x, order_of(x))


def same_strides(x: Tensor, y: Tensor) -> bool:
    """In the call that is being traced. Axes of length 1 count: ops choose a layout by them."""
    return [*map(present_value, x.stride())] == [*map(present_value, y.stride())]


def in_order(x: Tensor, order: Order) -> Tensor:
    """A fake tensor like `x`, in dense memory of its own."""
    return x.new_empty_strided(x.shape, dense_strides(x.shape, order))


def can_view(x: Tensor, shape: Sequence[Any]) -> bool:
    """Whether `x.view(shape)` is sure to work: no new axis may straddle a jump in the strides."""
    axes = [(n, step) for n, step in zip(x.shape, x.stride(), strict=True) if formulas([n]) != (1,)]
    starts: set[Any] = set()
    count = 1
    for n in reversed(shape):
        count = count * n
        starts.update(formulas([count]))
    count = 1
    for (n, step), (_, outer_step) in itertools.pairwise(reversed(axes)):
        count = count * n
        if formulas([n * step]) != formulas([outer_step]) and formulas([count])[0] not in starts:
            return False
    return True
