"""Maps the SymInts of fake tensors to run-time extents, and results in those back to SymInts.

`pattern_of` names the symbolic axes. Once an op has been traced on that pattern, `bind` turns its
domain into PyTorch's guards, and `empty_outputs` makes its results. All of it takes ints too.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from te_ops._runtime.domain import Domain, Extents
from te_ops._spec import Spec, Specs, is_c_order, output_order, symbols_of
from te_ops._symbolic.size import Atom, FloorDiv, Size, Symbol, as_symbol, symbol
from te_ops.torch._core import tensor_checks

#: An int or a SymInt for each run-time extent, by its name.
Bindings = Mapping[str, Any]


def pattern_of(specs: Specs, inputs: Sequence[Any]) -> tuple[Specs, Extents]:
    """The inputs' specs with an extent for each expression, and their values in this call."""
    names: dict[str, str] = {}
    extents = {}

    def extent(length: Any, value: int) -> int:
        if str(length).isdigit() or value == 0:
            return value
        name = names.setdefault(str(length), f"n{len(names)}")
        extents[name] = value
        return symbol(name)

    pattern = [
        Spec(map(extent, x.shape, spec.shape), spec.dtype, order=spec.order)
        if spec and isinstance(x, Tensor)
        else spec
        for spec, x in itertools.zip_longest(specs, inputs)
    ]
    return tuple(pattern), extents


def bind(domain: Domain, inputs: Sequence[Any]) -> Bindings:
    """The extents of a call that lies in the domain. Guards keep the graph's later calls there."""
    tensors = [(spec, x) for spec, x in zip(domain.inputs, inputs, strict=False) if spec]
    axes = [axis for spec, x in tensors for axis in zip(spec.shape, x.shape, strict=True)]
    extents = {found.name: length for n, length in reversed(axes) if (found := as_symbol(n))}
    for name, least in symbols_of(domain.inputs):
        _guard(extents[name] >= least)
    for size, relation in domain.conditions:
        value = evaluate(size, extents)
        _guard(value >= 0 if relation == ">=" else value == 0 if relation == "==" else value != 0)
    for n, length in axes:
        _guard(length == evaluate(n, extents))
    for _, x in tensors:
        _guard_order(x)
    return extents


def evaluate(size: int, extents: Bindings) -> Any:
    """The size as SymInt arithmetic, which makes no guard."""

    def value(atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return extents[atom.name]
        left, right = evaluate(atom.left, extents), evaluate(atom.right, extents)
        return left // right if isinstance(atom, FloorDiv) else torch.sym_max(left, right)

    if not isinstance(size, Size):
        return size
    return sum(math.prod(map(value, atoms), start=factor) for atoms, factor in size.terms)


def shape_at(spec: Spec, extents: Bindings) -> list[Any]:
    return [evaluate(n, extents) for n in spec.shape]


def empty_outputs(
    outputs: Specs, inputs: Specs, extents: Bindings, device: torch.device
) -> list[Tensor]:
    """A tensor like each that a kernel returns, with guards on what decides its memory order."""
    present = [spec for spec in inputs if spec]
    # Lists, since tuples compare their items, and so make guards, before their lengths.
    alike: Any = [SimpleNamespace(shape=shape_at(x, extents), order=x.order) for x in present]

    def empty(spec: Spec) -> Tensor:
        shape: Any = shape_at(spec, extents)
        rivals = [x for x in present if len(x.shape) == len(shape)]
        order = None if all(map(is_c_order, rivals)) else output_order(shape, alike)
        return tensor_checks.allocator(shape, spec.dtype, order or range(len(shape)))(device=device)

    return [empty(spec) for spec in outputs if spec]


def _guard(condition: Any) -> None:
    """Asking for its truth makes the guard, unless PyTorch can prove it."""
    if not condition:
        raise AssertionError(f"{condition} does not hold in the call that is being traced")


def _guard_order(x: Tensor) -> None:
    """Free strides, such as a slice's, might rank the axes otherwise in a later call."""
    steps, shape = x.stride(), x.shape
    axes = [axis for axis, step in enumerate(steps) if step != 0 and shape[axis] != 1]
    value = tensor_checks.present_value
    axes.sort(key=lambda axis: (value(steps[axis]), value(shape[axis])))
    for fast, slow in itertools.pairwise(axes):
        if str(steps[slow]) != str(steps[fast] * shape[fast]):  # Dense ones need no guard.
            _guard(
                steps[slow] > steps[fast]
                or (steps[slow] == steps[fast] and shape[slow] > shape[fast])
                or (steps[slow] == steps[fast] and shape[slow] == shape[fast])
            )
