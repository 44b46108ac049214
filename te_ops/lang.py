"""What an op is written with, beside TOPI.

`te` and `topi` are TVM's modules, loaded when first used: a file of ops can be imported, and its
cached kernels run, without the compiler.
"""

from __future__ import annotations

import functools
import importlib
import math
import numbers
from typing import TYPE_CHECKING, Any

from te_ops._errors import BadType, BadValue
from te_ops._frontend import markers
from te_ops._frontend.results import flatten, is_sequence, unflatten
from te_ops._spec import dtype_name, is_float

__all__ = [
    "const",
    "exact",
    "expm1",
    "gelu",
    "log1p",
    "logsumexp",
    "silu",
    "softplus",
    "stop_gradient",
    "switch",
    "switch_layer",
    "te",
    "topi",
]


class _LazyModule:
    """Stands for one of TVM's modules until an attribute is asked for."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    @functools.cached_property
    def _module(self) -> Any:
        from te_ops._libraries import import_compiler

        import_compiler()
        return importlib.import_module(self.__name__)

    def __getattr__(self, name: str) -> Any:
        # Tools probe every global for names such as __wrapped__, which is no reason to load TVM.
        if name.startswith("_"):
            raise AttributeError(f"module {self.__name__!r} has no public attribute {name!r}")
        return getattr(self._module, name)

    def __dir__(self) -> list[str]:
        return dir(self._module)

    def __repr__(self) -> str:
        return f"<module {self.__name__!r}, loaded on first use>"


if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from tvm import te, topi
    from tvm import tirx as _tirx
else:
    te = _LazyModule("tvm.te")
    topi = _LazyModule("tvm.topi")
    _tirx = _LazyModule("tvm.tirx")


def const(value: Any, dtype: Any = None) -> Any:
    """A scalar constant of the given dtype, from a number or an extent such as `x.shape[0]`.

    Unlike a bare Python float, it does not widen the 16-bit values that it meets.
    """
    if isinstance(value, _tirx.IntImm | _tirx.FloatImm):
        value, dtype = value.value, value.ty if dtype is None else dtype
    elif getattr(value, "shape", None) == () and hasattr(value, "item"):
        value, dtype = value.item(), value.dtype if dtype is None else dtype
    if not isinstance(value, numbers.Real):
        raise BadType(f"const: `value` must be a number, got {type(value).__name__}")
    if dtype is None:
        return _tirx.const(value)
    dtype = dtype_name(str(dtype) if type(dtype).__module__.startswith("tvm") else dtype)
    if is_float(dtype):
        number: float = float(value)
    elif math.isfinite(value) and value == int(value):  # type: ignore[call-overload]
        number = int(value)  # type: ignore[call-overload]
    else:
        raise BadValue(f"const: `value` must be a whole number for {dtype}, got {value}")
    try:
        return _tirx.const(number, dtype)
    except ValueError as error:
        raise BadValue(f"const: `value` must be within {dtype}'s range, got {value}") from error


def exact(value: Any) -> Any:
    """The value, rounded here: no fused multiply-add reaches across it.

    It is a tensor, a scalar expression or a tuple of them.
    """
    return _mark(markers.EXACT, value)


def stop_gradient(value: Any) -> Any:
    """The value, as a constant for differentiation.

    It is a tensor, a scalar expression or a tuple of them.
    """
    return _mark(markers.STOP_GRADIENT, value)


def log1p(x: Any) -> Any:
    """log(1 + x), accurate near 0."""
    return _stable().apply("log1p", _stable().log1p, x)


def expm1(x: Any) -> Any:
    """exp(x) − 1, accurate near 0."""
    return _stable().apply("expm1", _stable().expm1, x)


def softplus(x: Any) -> Any:
    """log(1 + exp(x)), without overflow."""
    return _stable().apply("softplus", _stable().softplus, x)


def silu(x: Any) -> Any:
    """x·sigmoid(x)."""
    return _stable().apply("silu", _stable().silu, x)


def gelu(x: Any, approximate: str = "none") -> Any:
    """x·Φ(x), where Φ is the normal distribution function, or with "tanh" its approximation."""
    if approximate not in ("none", "tanh"):
        raise BadValue(f"gelu: `approximate` must be 'none' or 'tanh', got {approximate!r}")
    formula = _stable().gelu if approximate == "none" else _stable().gelu_by_tanh
    return _stable().apply("gelu", formula, x)


def logsumexp(x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Any:
    """log(Σ exp(x)) over the axes, without overflow. Of no terms, or only −inf, it is −inf."""
    return _stable().logsumexp(x, axis, keepdims)


def _stable() -> Any:
    from te_ops._libraries import import_compiler

    import_compiler()
    from te_ops._frontend.syntax import stable

    return stable


def switch(condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two branches, by a one-element condition that is read at run time.

    A branch is a tensor or a tuple of tensors; both have the same shapes and dtypes. The branch
    not taken leaks no NaN, into the result or into a gradient.
    """
    flag = _only_element(condition, "switch: `condition`")
    holds = flag if flag.ty == "bool" else _tirx.Not(_tirx.EQ(flag, const(0, flag.ty)))
    return _choose("switch", holds, if_true, if_false)


def switch_layer(index: Any, layers: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    """The function among `layers` that a one-element integer picks at run time.

    `switch_layer(i, [f, g])(x)` is `f(x)` or `g(x)`. The layers return the same shapes and dtypes.
    A negative index counts from the end, and one out of range makes the call raise an error.
    """
    position = _only_element(index, "switch_layer: `index`")
    if "int" not in str(position.ty):
        raise BadType(f"switch_layer: `index` must be an integer, got {position.ty}")
    layers = flatten(layers)
    if not layers or not all(map(callable, layers)):
        raise BadType(f"switch_layer: `layers` must be one or more functions, got {layers!r}")
    chosen = _checked_position(position, len(layers))

    def chosen_layer(*inputs: Any, **attributes: Any) -> Any:
        *results, result = (layer(*inputs, **attributes) for layer in layers)
        for number, candidate in reversed(list(enumerate(results))):
            result = _choose("switch_layer", chosen.equal(number), candidate, result)
        return result

    return chosen_layer


def _checked_position(index: Any, count: int) -> Any:
    """The position that a Python index stands for, read from a table so that it is checked."""
    if isinstance(index, _tirx.IntImm) and not -count <= index.value < count:
        raise BadValue(f"switch_layer: `index` must pick one of {count} layers, got {index.value}")
    positions = te.compute((const(count, "int64"),), lambda i: i, "layers")
    wide = index.astype("int64")
    return positions(_tirx.Select(index < const(0, index.ty), wide + count, wide))


def _choose(caller: str, condition: Any, if_true: Any, if_false: Any) -> Any:
    first, second = (
        [None if part is None else _as_tensor(part, f"a branch of {caller}") for part in branch]
        for branch in (flatten(if_true), flatten(if_false))
    )
    if _describe(first) != _describe(second):
        raise BadValue(
            f"{caller}: the branches must have the same shapes and dtypes, "
            f"got {_describe(first)} and {_describe(second)}"
        )

    def select(a: te.Tensor, b: te.Tensor) -> te.Tensor:
        return te.compute(a.shape, lambda *i: _tirx.Select(condition, a(*i), b(*i)), caller)

    pairs = zip(first, second, strict=True)
    return unflatten(if_true, [None if a is None else select(a, b) for a, b in pairs])


def _describe(tensors: Sequence[te.Tensor | None]) -> str:
    return ", ".join(
        "None" if tensor is None else f"{tensor.dtype}{[int(n) for n in tensor.shape]}"
        for tensor in tensors
    )


def _mark(marker: str, value: Any) -> Any:
    name = marker.rpartition(".")[2]
    if is_sequence(value):
        return unflatten(value, [None if part is None else _mark(marker, part) for part in value])
    if isinstance(value, te.Tensor):
        return te.compute(value.shape, lambda *index: _mark(marker, value(*index)), name)
    scalar = _as_scalar(value, f"{name}: `value`")
    from te_ops._frontend.intrinsics import mark

    return mark(marker, scalar)


def _only_element(value: Any, what: str) -> Any:
    if not isinstance(value, te.Tensor):
        return _as_scalar(value, what)
    if any(int(extent) != 1 for extent in value.shape):
        raise BadValue(f"{what} must have one element, got {_describe([value])}")
    return value(*[0] * value.ndim)


def _as_tensor(value: Any, what: str) -> te.Tensor:
    if isinstance(value, te.Tensor):
        return value
    scalar = _as_scalar(value, what)
    return te.compute((), lambda: scalar, "scalar")


def _as_scalar(value: Any, what: str) -> Any:
    if hasattr(value, "asobject"):  # x[i] and a == b become expressions on demand.
        value = value.asobject()
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
        return const(value)
    if type(getattr(value, "ty", None)).__name__ != "PrimType":
        raise BadType(
            f"{what} must be a TE tensor, a scalar expression or a number, "
            f"got {type(value).__name__}"
        )
    return value
