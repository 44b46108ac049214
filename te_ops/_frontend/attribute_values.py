"""Attribute values: their normal form, and cache keys that differ whenever traces may differ."""

import enum
import marshal
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from te_ops._errors import BadType
from te_ops._frontend.counts import Count
from te_ops._spec import dtype_name

_SCALARS = (type(None), bool, int, float, str)

#: Marshalled values tell 1, 1.0, True, 0.0 and -0.0 apart, as `==` does not, and do it quickly.
#: This version of the format has no back references. The bytes are only compared, never loaded.
MARSHAL_VERSION = 2


def is_plain(value: Any) -> bool:
    """Whether it is made only of Python's scalars, tuples and lists, which `marshal` can hold."""
    if type(value) in (tuple, list):
        return all(map(is_plain, value))
    return type(value) in _SCALARS


def normalise(value: Any) -> Any:
    """NumPy's and TVM's scalars as Python's, dtypes as names, and lists as private copies."""
    if type(value) in _SCALARS or isinstance(value, enum.Enum):
        return value
    if isinstance(value, tuple | list):
        items = map(normalise, value)
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return list(items) if isinstance(value, list) else tuple(items)
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        return value.item()
    if type(value) is Count:
        return int(value)
    if hasattr(type(value), "expr_ty"):  # One of TVM's values.
        from te_ops._frontend.extents import fixed, is_run_time_constant

        if is_run_time_constant(value):
            value = fixed(value, "it is given to an op as an attribute")
        if type(value).__name__ in ("IntImm", "FloatImm"):
            return value.value
    if _is_dtype(value):
        return dtype_name(value)
    return value


def _is_dtype(value: Any) -> bool:
    is_scalar_type = isinstance(value, type) and isinstance(getattr(value, "dtype", 0), np.dtype)
    is_scalar_type |= isinstance(value, type) and issubclass(value, np.generic)
    is_other = type(value).__name__ in ("dtype", "PrimType", "DtypeName")  # PyTorch, TVM, ours
    return is_scalar_type or is_other or isinstance(value, np.dtype)


def normalise_all(attributes: Mapping[str, Any]) -> dict[str, Any]:
    normalised = {}
    for name, value in attributes.items():
        try:
            normalised[name] = normalise(value)
        except BadType as error:
            raise BadType(f"attribute `{name}`: {error}") from None
    return normalised


def key(attributes: Mapping[str, Any]) -> Hashable:
    """A cache key for normalised attributes. Refuses values that could change after it is made."""
    return tuple((name, _key(name, attributes[name])) for name in sorted(attributes))


def _key(name: str, value: Any) -> Hashable:
    if is_plain(value):
        return marshal.dumps(value, MARSHAL_VERSION)
    if isinstance(value, tuple | list):
        return type(value), tuple(_key(name, item) for item in value)
    if isinstance(value, enum.Enum) or (callable(value) and isinstance(value, Hashable)):
        return type(value), value
    hint = "; pass an array as a tensor" if hasattr(value, "__dlpack__") else ""
    raise BadType(
        f"attribute `{name}` must be None, a number, a string, a dtype, an enum, a function, "
        f"or a tuple or list of them, got {type(value).__name__}{hint}"
    )


def describe(attributes: Mapping[str, Any]) -> str:
    """The attributes as they would be typed, the same in every process."""
    return ", ".join(f"{name}={_describe(value)}" for name, value in attributes.items())


def _describe(value: Any) -> str:
    if is_plain(value):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe, value))})"
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    return getattr(value, "__name__", type(value).__name__)
