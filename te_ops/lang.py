"""The language that ops are written in: TE, TOPI, and the functions that they lack.

`te` and `topi` are TVM's modules, loaded when first used: a file of ops can be imported, and its
cached kernels run, without the compiler.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from te_ops._dtypes import INTEGERS
from te_ops._errors import BadType, BadValue
from te_ops._frontend import markers
from te_ops._frontend.lazy_tvm import te, tirx, topi
from te_ops._frontend.results import flatten, unflatten
from te_ops._frontend.values import (
    as_tensor,
    const,
    describe,
    dtype_of,
    marked,
    only_element,
    same_shape,
    shape_of,
)

__all__ = [
    "const",
    "exact",
    "expm1",
    "gelu",
    "log1p",
    "logsumexp",
    "random",
    "silu",
    "softplus",
    "stop_gradient",
    "switch",
    "switch_layer",
    "te",
    "topi",
]


def exact(value: Any) -> Any:
    """The value, rounded here: no fused multiply-add reaches across it.

    It is a tensor, a scalar expression or a tuple of them.
    """
    return marked(markers.EXACT, value)


def stop_gradient(value: Any) -> Any:
    """The value, as a constant for differentiation.

    It is a tensor, a scalar expression or a tuple of them.
    """
    return marked(markers.STOP_GRADIENT, value)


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


def random(seed: Any, shape: Any, *, stream: Any = 0) -> Any:
    """A float32 tensor of uniform random numbers in [0, 1): multiples of 2⁻²⁴, from Philox4x32-10.

    A value depends only on the seed, the stream and its position in C order. Seed and stream
    are integers or one-element integer tensors. Draws that differ in either are independent.
    """
    from te_ops._libraries import import_compiler

    import_compiler()
    from te_ops._frontend import random

    return random.random(seed, shape, stream)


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
    flag = only_element(condition, "switch: `condition`")
    holds = flag if flag.ty == "bool" else tirx.Not(tirx.EQ(flag, const(0, flag.ty)))
    return _choose("switch", holds, if_true, if_false)


def switch_layer(index: Any, layers: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    """The function among `layers` that a one-element integer picks at run time.

    `switch_layer(i, [f, g])(x)` is `f(x)` or `g(x)`. The layers return the same shapes and dtypes.
    A negative index counts from the end, and one out of range makes the call raise an error.
    """
    position = only_element(index, "switch_layer: `index`")
    if str(position.ty) not in INTEGERS:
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
    if isinstance(index, tirx.IntImm) and not -count <= index.value < count:
        raise BadValue(f"switch_layer: `index` must pick one of {count} layers, got {index.value}")
    positions = te.compute((const(count, "int64"),), lambda i: i, "layers")
    wide = index.astype("int64")
    return positions(tirx.Select(index < const(0, index.ty), wide + count, wide))


def _choose(caller: str, condition: Any, if_true: Any, if_false: Any) -> Any:
    first, second = (
        [None if part is None else as_tensor(part, f"a branch of {caller}") for part in branch]
        for branch in (flatten(if_true), flatten(if_false))
    )
    if len(first) != len(second) or not all(map(_are_alike, first, second)):
        raise BadValue(
            f"{caller}: the branches must have the same shapes and dtypes, "
            f"got {describe(first)} and {describe(second)}"
        )

    def select(a: te.Tensor, b: te.Tensor) -> te.Tensor:
        return te.compute(a.shape, lambda *i: tirx.Select(condition, a(*i), b(*i)), caller)

    pairs = zip(first, second, strict=True)
    return unflatten(if_true, [None if a is None else select(a, b) for a, b in pairs])


def _are_alike(a: te.Tensor | None, b: te.Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return dtype_of(a) == dtype_of(b) and same_shape(shape_of(a), shape_of(b))
