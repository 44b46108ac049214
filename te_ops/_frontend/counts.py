"""What an op's code gets where it would get a Python int, such as `x.size`, of run-time extents."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from te_ops._symbolic.size import Size, equal, fix

_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod")
_FIXING = ("truediv", "pow", "divmod", "and", "or", "xor", "lshift", "rshift")
_ORDER = ("lt", "le", "gt", "ge")
#: What is right on sizes.
_EXACT: dict[str, Callable[[int, int], Any]] = {
    "eq": equal,
    "ne": lambda a, b: not equal(a, b),
    **{name: getattr(operator, name) for name in (*_ARITHMETIC, *_ORDER)},
}


class Count:
    """Acts as that int does. Integer arithmetic stays symbolic, and most else fixes the extents.

    A bare `Size` would not do, since its `==` and `hash` go by its formula.
    """

    __slots__ = ("_size",)

    def __init__(self, size: int) -> None:
        self._size = size

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __bool__(self) -> bool:
        return bool(self._size)

    def __neg__(self) -> Any:
        return counted(-self._size)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(fix(self._size), dtype)

    def __getattr__(self, name: str) -> Any:
        getattr(int, name)  # A probe for an attribute that an int lacks fixes nothing.
        return getattr(fix(self._size), name)


def counted(size: int) -> Any:
    return Count(size) if isinstance(size, Size) else size


def uncounted(value: Any) -> Any:
    """The size behind a count. Anything else stays as it is."""
    return value._size if type(value) is Count else value


def _fixing(name: str) -> Callable[..., Any]:
    return lambda count, *rest: getattr(fix(count._size), name)(*rest)


def _binary(name: str, *, is_reflected: bool = False) -> Callable[[Count, Any], Any]:
    plain = divmod if name == "divmod" else getattr(operator, f"__{name}__")

    def method(count: Count, other: Any) -> Any:
        if hasattr(type(other), "expr_ty"):  # One of TVM's values, which has our syntax.
            return NotImplemented
        function, pair = _EXACT.get(name), (count._size, uncounted(other))
        if not function or not isinstance(pair[1], int | Size):
            function, pair = plain, (fix(pair[0]), fix(pair[1]))
        return counted(function(*(pair[::-1] if is_reflected else pair)))

    return method


for _name in (*_EXACT, *_FIXING):
    setattr(Count, f"__{_name}__", _binary(_name))
for _name in (*_ARITHMETIC, *_FIXING):
    setattr(Count, f"__r{_name}__", _binary(_name, is_reflected=True))
for _name in (
    *("index", "int", "float", "hash", "repr", "format", "reduce_ex"),
    *("pos", "abs", "invert", "round", "floor", "ceil", "trunc"),
):
    setattr(Count, f"__{_name}__", _fixing(f"__{_name}__"))
