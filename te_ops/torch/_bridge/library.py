"""Kernels as a torch.library op, which is how PyTorch's tracers and compilers see them."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_ops._errors import Error
from te_ops._frontend.results import flatten
from te_ops._jit import dynamic, memory_cache
from te_ops._jit.op import Op
from te_ops._jit.request import Request
from te_ops._runtime import devices
from te_ops._runtime.domain import Domain
from te_ops._spec import Spec, Specs
from te_ops.torch._bridge import splits, sym_ints
from te_ops.torch._bridge.names import name_of, op_as_traced, op_named
from te_ops.torch._core import tensor_checks

LIBRARY = torch.library.Library("te_ops", "FRAGMENT")


def run(op: Op, inputs: Sequence[Any]) -> tuple[Tensor | None, ...]:
    """The op's outputs, with no autograd."""
    if not tensor_checks.is_intercepted(inputs):
        return flatten(op(*inputs))
    tensors = tensor_checks.as_tensors(inputs)
    split, specs, _ = splits.find(op, tensors, ())
    if tensor_checks.are_fake(tensors):
        _prepare(op, split.domain.inputs, specs, tensors)
    outputs = torch.ops.te_ops.kernel(name_of(op, split.guards), tensors)
    return restore_disabled(outputs, flatten(split.form))


def request_for(op: Op, specs: Specs, device: torch.device) -> Request:
    target = devices.target_at(str(device) if device.type == "cuda" else "cpu")
    return Request(op._definition, specs, op._attributes, target)


def drop_disabled(outputs: Sequence[Tensor | None]) -> list[Tensor]:
    """The outputs without the None of each disabled one, which a library op cannot return."""
    return [y for y in outputs if y is not None]


def restore_disabled(
    outputs: Sequence[Tensor], specs: Sequence[Spec | None]
) -> tuple[Tensor | None, ...]:
    """Undoes `drop_disabled`."""
    remaining = iter(outputs)
    return tuple(next(remaining) if spec else None for spec in specs)


def _prepare(op: Op, pattern: Specs, specs: Specs, tensors: Sequence[Tensor | None]) -> None:
    """Start on the kernel that the graph will call, for all the sizes that the graph serves."""
    with contextlib.suppress(Error):  # The graph may never run here. If it does, the call says why.
        request = request_for(op, specs, tensor_checks.device_of(tensors))
        if extents := Domain(pattern).extents(specs):
            dynamic.start_variant(request._replace(specs=pattern, extents=extents))
        else:
            memory_cache.find(request)


def _kernel(name: str, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    with torch.no_grad():
        return drop_disabled(flatten(op_as_traced(name)(*tensors)))


def _fake_kernel(name: str, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    split, _, extents = splits.find(op_named(name), tensors, ())
    device = tensor_checks.device_of(tensors)
    return sym_ints.empty_outputs(flatten(split.form), split.domain.inputs, extents, device)


# The outputs' strides follow from the inputs', so a compiler must not choose others.
LIBRARY.define(
    "kernel(str op, Tensor?[] tensors) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
LIBRARY.impl("kernel", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("te_ops::kernel", _fake_kernel, lib=LIBRARY)
