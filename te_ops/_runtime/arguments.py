"""Checks a call's arrays, on whichever device they are, and finds how they lie in memory."""

import sys
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from te_ops._errors import BadType, BadValue
from te_ops._runtime import arrays, devices
from te_ops._runtime.arrays import Array
from te_ops._runtime.artifact import Signature
from te_ops._spec import Spec


def read(name: str, value: Any) -> Array:
    if arrays.is_zero_tensor(value):
        return _read_zeros(name, value)
    view = devices.at(arrays.check_devices([name], [value])).view(name, value)
    spec, dense = arrays.layout(view.shape, view.strides, arrays.checked_dtype(name, view.dtype))
    direct = dense and view.dtype.isnative and arrays.address(view) % view.itemsize == 0
    is_negated = arrays.is_torch(value) and value.is_neg()
    return Array(name, value, view, spec, direct and not is_negated)


def _read_zeros(name: str, tensor: Any) -> Array:
    arrays.check_autograd(name, tensor)
    zero = sys.modules["torch"].zeros((), dtype=tensor.dtype, device=tensor.device)
    array = read(name, zero.expand(tensor.shape))
    strides = tuple(step * tensor.itemsize for step in tensor.stride())
    spec, _ = arrays.layout(array.spec.shape, strides, array.spec.dtype)
    return replace(array, spec=spec, direct=False)


def read_out(
    signature: Signature, out: Any, unversioned: Collection[int] = ()
) -> list[Array | None]:
    """Check `out=`, and return the array given for each output.

    Autograd is not told of a write to the outputs at the positions `unversioned`.
    """
    specs, names = signature.outputs, signature.output_names
    if out is None:
        return [None] * len(specs)
    is_sequence = isinstance(out, tuple | list)
    given = list(out) if is_sequence else [out]
    if len(given) != len(specs):
        raise BadValue(
            f"`out` must be a tuple with an array or None for each of ({', '.join(names)}), "
            f"got {len(given) if is_sequence else type(out).__name__}"
        )
    labels = [f"out[{i}]" for i in range(len(given))] if is_sequence else ["out"]
    arrays.check_devices(labels, given)
    outputs = enumerate(map(_read_output, labels, given, specs))
    return [replace(a, versioned=False) if a and i in unversioned else a for i, a in outputs]


def _read_output(name: str, value: Any, spec: Spec | None) -> Array | None:
    if value is None:
        return None
    if spec is None:
        raise BadValue(f"`{name}` must be None, since that output is disabled")
    array = read(name, value)
    check_shape_and_dtype(array, spec)
    if arrays.is_zero_tensor(value):
        raise BadValue(f"`{name}` must be writable, got one of PyTorch's immutable zero tensors")
    if isinstance(value, np.generic) or not array.view.flags.writeable:
        raise BadValue(f"`{name}` must be writable, got a read-only {type(value).__name__}")
    if arrays.is_torch(value) and arrays.is_frozen(value):
        raise BadValue(f"`{name}` is an inference tensor, writable only in inference mode")
    return array


def check_shape_and_dtype(array: Array, spec: Spec) -> None:
    if array.spec.dtype != spec.dtype:
        raise BadType(f"`{array.name}` must have dtype {spec.dtype}, got {array.spec.dtype}")
    if array.spec.shape != spec.shape:
        raise BadValue(f"`{array.name}` must have shape {spec.shape}, got {array.spec.shape}")
