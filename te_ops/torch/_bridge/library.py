"""Kernels as a torch.library op, which is how PyTorch's tracers and compilers see them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_ops._errors import naming
from te_ops._frontend.results import flatten
from te_ops._jit.kernel import Kernel
from te_ops._jit.op import Op
from te_ops._spec import Spec
from te_ops.torch._bridge.names import name_of, op_as_traced, op_named
from te_ops.torch._core import tensor_checks

LIBRARY = torch.library.Library("te_ops", "FRAGMENT")


def run(op: Op, inputs: Sequence[Any]) -> tuple[Tensor | None, ...]:
    """The op's outputs, with no autograd."""
    if not tensor_checks.is_intercepted(inputs):
        return flatten(op(*inputs))
    tensors = tensor_checks.as_tensors(inputs)
    kernel = _compile(op, tensors)
    outputs = torch.ops.te_ops.kernel(name_of(op, kernel._guards), tensors)
    return restore_disabled(outputs, kernel._signature.outputs)


def drop_disabled(outputs: Sequence[Tensor | None]) -> list[Tensor]:
    """The outputs without the None of each disabled one, which a library op cannot return."""
    return [y for y in outputs if y is not None]


def restore_disabled(
    outputs: Sequence[Tensor], specs: Sequence[Spec | None]
) -> tuple[Tensor | None, ...]:
    """Undoes `drop_disabled`."""
    remaining = iter(outputs)
    return tuple(next(remaining) if spec else None for spec in specs)


def _compile(op: Op, tensors: Sequence[Tensor | None]) -> Kernel:
    device = tensor_checks.device_of(tensors)
    with naming(op._definition.name):
        specs = tensor_checks.specs_of(op, tensors)
    return op.compile(*specs, target="cuda" if device.type == "cuda" else "cpu")


def _kernel(name: str, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    with torch.no_grad():
        return drop_disabled(flatten(op_as_traced(name)(*tensors)))


def _fake_kernel(name: str, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    specs = _compile(op_named(name), tensors)._signature.outputs
    device = tensor_checks.device_of(tensors)
    return [tensor_checks.empty(spec, device) for spec in specs if spec]


# The outputs' strides follow from the inputs', so a compiler must not choose others.
LIBRARY.define(
    "kernel(str op, Tensor?[] tensors) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
LIBRARY.impl("kernel", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("te_ops::kernel", _fake_kernel, lib=LIBRARY)
