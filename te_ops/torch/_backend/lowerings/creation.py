"""Tensors that are made from numbers.

`zeros_like(x)` and its kin only measure x, so they are traced as ops that take its sizes instead.
Otherwise the partitioner would save x for them, and a region would take it as an input.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from te_ops._dtypes import DTYPES, HALVES
from te_ops._spec import dense_strides, is_float
from te_ops._torch_internals.backend import statically_known_true, sym_eq
from te_ops.torch._backend.lowerings.promotion import why_not_numbers
from te_ops.torch._backend.lowerings.scalar import Scalar, number
from te_ops.torch._backend.lowerings.stages import compute
from te_ops.torch._backend.lowerings.table import Kind, Result, aten, decomposes, lowers, primitive

if TYPE_CHECKING:
    from tvm.te import Tensor

_constant = functools.partial(lowers, kind=Kind.CONSTANT)
#: The axes of each memory format, slowest first.
_ORDERS = {torch.channels_last: (0, 2, 3, 1), torch.channels_last_3d: (0, 2, 3, 4, 1)}


@primitive(
    "full_strided(SymInt[] size, Scalar value, SymInt[] stride, *, ScalarType dtype, Device device)"
    " -> Tensor",
    fake=lambda size, value, stride, **options: torch.empty_strided(size, stride, **options),
)
def full_strided(size: Any, value: Any, stride: Any, **options: Any) -> torch.Tensor:
    return torch.empty_strided(size, stride, **options).fill_(value)


def _why_not_full(out: Result, size: Any, value: Any, *_: Any) -> str | None:
    return why_not_numbers(out.dtype, value)


@_constant(aten.scalar_tensor, unless=lambda out, value: why_not_numbers(out.dtype, value))
def filled(out: Result, value: Any) -> Tensor:
    return compute(out.shape, lambda *_: number(value, out.dtype), "full")


@_constant(aten.full.default, full_strided, unless=_why_not_full)
def _full(out: Result, size: Any, value: Any, *_: Any) -> Tensor:
    return filled(out, value)


@_constant(aten.zeros.default, aten.empty.memory_format, aten.empty_strided, aten.empty_permuted)
def _zeros(out: Result, *_: Any) -> Tensor:
    return filled(out, 0)


@_constant(aten.ones.default)
def _ones(out: Result, size: Any) -> Tensor:
    return filled(out, 1)


@_constant(aten.eye)
def _eye(out: Result, *_: Any) -> Tensor:
    return compute(out.shape, lambda i, j: Scalar(i).equals(Scalar(j)), "eye")


def _why_not_range(out: Result, *bounds: Any) -> str | None:
    is_whole = not any(isinstance(x, float) for x in bounds)
    if out.dtype == "bool" or not (is_whole or is_float(out.dtype)):
        return f"its bounds are not of {out.dtype}"
    reach = 2 << DTYPES[out.dtype].fraction_bits
    if out.dtype in HALVES and not all(type(x) is int and abs(x) <= reach for x in bounds):
        return "how PyTorch rounds it depends on the vector width"
    return None


@_constant(aten.arange.start, aten.arange.start_step, unless=_why_not_range)
def _range(out: Result, start: Any, end: Any, step: Any = 1) -> Tensor:
    dtype = "float64" if any(isinstance(x, float) for x in (start, step)) else "int64"
    return compute(out.shape, lambda i: Scalar(i).to(dtype) * step + start, "arange")


@_constant(aten.arange.default, unless=_why_not_range)
def _range_from_zero(out: Result, end: Any) -> Tensor:
    return _range(out, 0, end)


@_constant(torch.ops.prims.iota)
def _iota(out: Result, length: Any, *, start: Any, step: Any, requires_grad: bool) -> Tensor:
    return _range(out, start, None, step)


def new_strides(shape: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """Those of a new tensor, in which an empty axis steps like one of length 1."""
    return [*dense_strides(tuple(torch.sym_max(n, 1) for n in shape), tuple(order))]


def strides_like(x: torch.Tensor, memory_format: Any = None) -> list[Any]:
    """Those of `empty_like(x)`: x's own, unless it has gaps or repeats."""
    if memory_format not in (None, torch.preserve_format):
        return new_strides(x.shape, _ORDERS.get(memory_format, range(x.ndim)))
    strides = new_strides(x.shape, range(x.ndim) if is_plain(x, x.stride()) else x.dim_order())
    axes = zip(x.shape, x.stride(), strides, strict=True)
    is_dense = all(_same(n, 1) or _same(own, due) for n, own, due in axes)
    return list(x.stride()) if is_dense else strides


def is_plain(x: torch.Tensor, strides: Sequence[Any]) -> bool:
    """Whether these are the strides of a new tensor of x's shape."""
    return _same(list(strides), new_strides(x.shape, range(x.ndim)))


def _same(first: Any, second: Any) -> bool:
    return statically_known_true(sym_eq(first, second))


def _options(x: torch.Tensor, given: dict[str, Any]) -> dict[str, Any] | None:
    """The dtype and the device of a tensor like x, if it is plain memory."""
    if given.get("pin_memory") or {x.layout, given.get("layout") or x.layout} != {torch.strided}:
        return None
    return {"dtype": given.get("dtype") or x.dtype, "device": given.get("device") or x.device}


@decomposes(aten.full_like, aten.fill.Scalar)
def _full_like(x: torch.Tensor, value: Any, **given: Any) -> Any:
    if (options := _options(x, given)) is None:
        return NotImplemented
    strides = strides_like(x, given.get("memory_format"))
    if is_plain(x, strides):
        return aten.full.default(x.shape, value, **options)
    return full_strided(x.shape, value, strides, **options)


@decomposes(aten.empty_like)
def _empty_like(x: torch.Tensor, **given: Any) -> Any:
    return _new_empty_strided(x, x.shape, strides_like(x, given.get("memory_format")), **given)


@decomposes(aten.new_full)
def _new_full(x: torch.Tensor, size: Any, value: Any, **given: Any) -> Any:
    options = _options(x, given)
    return aten.full.default(size, value, **options) if options else NotImplemented


@decomposes(aten.new_empty)
def _new_empty(x: torch.Tensor, size: Any, **given: Any) -> Any:
    options = _options(x, given)
    return aten.empty.memory_format(size, **options) if options else NotImplemented


@decomposes(aten.new_empty_strided)
def _new_empty_strided(x: torch.Tensor, size: Any, stride: Any, **given: Any) -> Any:
    options = _options(x, given)
    return aten.empty_strided.default(size, stride, **options) if options else NotImplemented


decomposes(aten.zeros_like, aten.zero.default)(functools.partial(_full_like, value=0))
decomposes(aten.ones_like)(functools.partial(_full_like, value=1))
decomposes(aten.new_zeros)(functools.partial(_new_full, value=0))
decomposes(aten.new_ones)(functools.partial(_new_full, value=1))
