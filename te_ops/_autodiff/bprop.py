"""Call a registered bprop, and check what it returns."""

import inspect
from collections.abc import Sequence
from typing import Any

from tvm import te

from te_ops._errors import BadType, BadValue
from te_ops._frontend.results import flatten, unflatten
from te_ops._frontend.tape import RecordedCall, nonzero, zeros_like
from te_ops._frontend.values import same_shape, shape_of
from te_ops._spec import is_float


def call_rule(call: RecordedCall, cotangents: Sequence[te.Tensor | None]) -> list[te.Tensor | None]:
    """A gradient for each input, from a cotangent for each output. None is zero in both."""
    rule = call.definition.rule
    assert rule is not None
    dout = [
        zeros_like(output) if cotangent is None and is_differentiable(output) else cotangent
        for output, cotangent in zip(flatten(call.result), cotangents, strict=True)
    ]
    keywords = {"out": call.result, "dout": unflatten(call.result, dout), **call.attributes}
    owner = f"the bprop of {call.definition.name}"
    try:
        inspect.signature(rule).bind(*call.inputs, **keywords)
    except TypeError as error:
        raise BadType(
            f"{owner} must take {len(call.inputs)} inputs and the keywords {', '.join(keywords)}: "
            f"{error}"
        ) from error

    gradients = flatten(rule(*call.inputs, **keywords))
    names = call.definition.tensor_names(len(call.inputs))
    if len(gradients) != len(names):
        raise BadValue(
            f"{owner} must return one gradient for each input ({', '.join(names)}), "
            f"got {len(gradients)}"
        )
    for name, tensor, gradient in zip(names, call.inputs, gradients, strict=True):
        if is_differentiable(tensor):
            check_cotangent(gradient, tensor, f"the gradient of `{name}` from {owner}")
    return [
        nonzero(gradient) if is_differentiable(tensor) else None
        for tensor, gradient in zip(call.inputs, gradients, strict=True)
    ]


def is_differentiable(tensor: te.Tensor | None) -> bool:
    return tensor is not None and is_float(str(tensor.dtype))


def has_one_element(shape: Sequence[int]) -> bool:
    return same_shape(shape, [1] * len(shape))


def check_cotangent(cotangent: Any, tensor: te.Tensor, what: str) -> None:
    """Require None, or a float tensor of the same shape. All one-element shapes count as one."""
    if cotangent is None:
        return
    if not isinstance(cotangent, te.Tensor):
        raise BadType(f"{what} must be a TE tensor or None, got {type(cotangent).__name__}")
    if not is_differentiable(cotangent):
        raise BadType(f"{what} must be floating-point, got {cotangent.dtype}")
    expected, given = shape_of(tensor), shape_of(cotangent)
    if not same_shape(given, expected) and not has_one_element(given + expected):
        raise BadValue(f"{what} must have shape {expected}, got {given}")
