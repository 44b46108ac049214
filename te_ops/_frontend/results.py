"""What an op returns: one value, or a tuple, list or named tuple of them."""

from collections.abc import Iterable
from typing import Any


def is_sequence(result: Any) -> bool:
    # TOPI's C++ functions, such as split, return TVM's own array type.
    return isinstance(result, tuple | list) or type(result).__module__ == "tvm_ffi.container"


def flatten(result: Any) -> tuple[Any, ...]:
    return tuple(result) if is_sequence(result) else (result,)


def unflatten(like: Any, values: Iterable[Any]) -> Any:
    """Put `values` in the form that `like` has."""
    if hasattr(like, "_fields"):
        return type(like)(*values)
    if isinstance(like, list):
        return list(values)
    if is_sequence(like):
        return tuple(values)
    (value,) = values
    return value
