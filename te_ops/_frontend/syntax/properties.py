"""`shape` and `dtype`, as values that compare as NumPy's do."""

import math
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, te

from te_ops._errors import BadType
from te_ops._frontend.counts import counted
from te_ops._frontend.extents import are_open, disguised
from te_ops._frontend.syntax.operands import resolved
from te_ops._frontend.values import dtype_of, same_shape, shape_of
from te_ops._spec import dtype_name, numpy_dtype
from te_ops._symbolic.size import Size, fix


def name_of(dtype: Any) -> str:
    """The name of a dtype. Python's `float`, `int` and `bool` have NumPy's meaning."""
    if any(dtype is builtin for builtin in (float, int, bool)):
        return np.dtype(dtype).name
    return dtype_name(str(dtype) if isinstance(dtype, ir.PrimType) else dtype)


class DtypeName(str):
    """A string, as in older TVM, with the attributes of a `PrimType` and of NumPy's dtype."""

    def __eq__(self, other: object) -> bool:
        try:
            return str(self) == str(other) or str(self) == name_of(other)
        except BadType:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __tvm_ffi_object__(self) -> Any:
        """TVM's own functions get the `PrimType` that they expect."""
        return ir.PrimType(str(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"a dtype has no attribute {name!r}")
        prim_type = ir.PrimType(str(self))
        return getattr(prim_type if hasattr(prim_type, name) else numpy_dtype(str(self)), name)


def _value(extent: Any) -> Any:
    return fix(resolved(extent))


class _Extents:
    """A mixin that lets a shape be compared and concatenated with Python's tuples and lists."""

    def __eq__(self: Any, other: object) -> bool:
        if not isinstance(other, tuple | list | tvm_ffi.Array):
            return NotImplemented
        ours, theirs = [*map(resolved, self)], [*map(resolved, other)]
        if all(isinstance(extent, int | Size) for extent in (*ours, *theirs)):
            return same_shape(ours, theirs)
        return [*map(fix, ours)] == [*map(fix, theirs)]

    def __ne__(self: Any, other: object) -> bool:
        return not self == other

    def __hash__(self: Any) -> int:
        return hash(tuple(map(_value, self)))

    def __add__(self: Any, other: Any) -> Any:
        return type(self)([*self, *other])

    def __radd__(self: Any, other: Any) -> Any:
        return type(self)([*other, *self])

    def __getitem__(self: Any, key: Any) -> Any:
        found = [*self][key]
        return _Part(found) if isinstance(key, slice) else found

    def __repr__(self: Any) -> str:
        return repr(tuple(map(_value, self)))


class Shape(_Extents, tuple[Any, ...]):
    pass


class _Part(_Extents, list[Any]):  # type: ignore[misc]
    """A slice of a shape. It is a list, as in TVM, so code may change it."""


def dtype(value: Any) -> DtypeName:
    return DtypeName(dtype_of(value))


def shape(tensor: te.Tensor) -> Shape:
    return Shape(map(disguised, tensor.shape) if are_open() else tensor.shape)


def size(tensor: te.Tensor) -> int:
    return counted(math.prod(shape_of(tensor)))
