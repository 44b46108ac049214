"""Argument checks. Each error names the argument, what was expected and what came.

Arguments are passed by keyword, which is how a check learns their names.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from te_ops._errors import BadType, BadValue
from te_ops._frontend.values import dtype_of, same_shape, shape_of

if TYPE_CHECKING:
    from tvm.te import Tensor

FLOATS = ("float32", "float16", "bfloat16", "float64")


def one_of(choices: Collection[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def check_dtype(dtypes: Collection[str], /, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is None or dtype_of(tensor) not in dtypes:
            found = None if tensor is None else dtype_of(tensor)
            raise BadType(f"{name} must be a tensor of dtype {one_of(dtypes)}, got {found}")


def check_floats(**tensors: Tensor) -> None:
    """Require floating-point tensors, all with the shape and dtype of the first."""
    check_dtype(FLOATS, **tensors)
    check_same_shape(**tensors)
    (first, model), *others = tensors.items()
    for name, tensor in others:
        if dtype_of(tensor) != dtype_of(model):
            raise BadType(
                f"{name} must have the dtype of {first}, {dtype_of(model)}, got {dtype_of(tensor)}"
            )


def check_same_shape(**tensors: Tensor) -> None:
    (first, model), *others = tensors.items()
    for name, tensor in others:
        if not same_shape(shape_of(tensor), shape_of(model)):
            raise BadValue(
                f"{name} must have the shape of {first}, {shape_of(model)}, got {shape_of(tensor)}"
            )


def check_rank(least: int, most: int | None = None, /, **tensors: Tensor) -> None:
    expected = f"at least {least}" if most is None else one_of(range(least, most + 1))
    for name, tensor in tensors.items():
        if tensor.ndim < least or (most is not None and tensor.ndim > most):
            raise BadValue(f"{name} must have rank {expected}, got shape {shape_of(tensor)}")


def check_not_empty(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not all(shape_of(tensor)):
            raise BadValue(f"{name} must not be empty, got shape {shape_of(tensor)}")


def check_choice(choices: Collection[Any], /, **attributes: object) -> None:
    for name, value in attributes.items():
        if value not in tuple(choices):
            raise BadValue(f"{name} must be {one_of([*map(repr, choices)])}, got {value!r}")


def check_flag(**attributes: object) -> None:
    for name, value in attributes.items():
        if not isinstance(value, numbers.Integral) or value not in (0, 1):
            raise BadType(f"{name} must be True or False, got {value!r}")


def check_integer(least: float, most: float = math.inf, /, **attributes: Any) -> None:
    for name, value in attributes.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise BadType(f"{name} must be an integer, got {value!r}")
    check_number(least, most, **attributes)


def check_number(least: float = -math.inf, most: float = math.inf, /, **attributes: Any) -> None:
    """Require finite real numbers from `least` to `most`, both included."""
    for name, value in attributes.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise BadType(f"{name} must be a number, got {value!r}")
        if not math.isfinite(value):
            raise BadValue(f"{name} must be finite, got {value!r}")
        # As a float, 2**63 - 1 would round up past itself.
        exact = int(value) if isinstance(value, numbers.Integral) else float(value)
        if not least <= exact <= most:
            expected = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise BadValue(f"{name} must be {expected}, got {value!r}")


def check_axis(tensor: Tensor, /, **attribute: int) -> int:
    """Require the one attribute to be an axis of the tensor, and return it as non-negative."""
    if tensor.ndim == 0:
        raise BadValue(f"{next(iter(attribute))} must be an axis, but the tensor is 0-d")
    check_integer(-tensor.ndim, tensor.ndim - 1, **attribute)
    (axis,) = attribute.values()
    return int(axis) % tensor.ndim
