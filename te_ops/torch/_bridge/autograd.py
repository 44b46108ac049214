"""Calls an op under autograd, through a forward and a backward op that are cached by shape."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from te_ops._errors import BadValue, naming
from te_ops._frontend.results import flatten
from te_ops._jit import memory_cache
from te_ops._jit.op import Op
from te_ops._runtime.lock import LOCK
from te_ops._spec import is_c_order
from te_ops._torch_internals import any_requires_grad
from te_ops.torch._bridge import partition
from te_ops.torch._bridge.library import run
from te_ops.torch._core import tensor_checks
from te_ops.torch._core.eager import PLAIN_TYPES, direct_apply

_MAX_PAIRS = 4096


class OpPair:
    """The forward and backward ops for one set of input specs, and the tensors saved between."""

    def __init__(self, op: Op, specs: partition.Specs, wanted: tuple[int, ...]) -> None:
        split = partition.split(op, specs, wanted)
        self.name, self.form = op._definition.name, split.form
        self.guards, self._is_guarded = split.guards, bool(split.guards)
        outputs = flatten(split.form)
        self._inputs, self._outputs = len(specs), len(outputs)
        first_extra = len(specs) + len(outputs)

        self.forward_op = partition.forward_op(op, split, len(specs))
        #: The positions of the saved tensors among the inputs, the outputs and the extras.
        self._saved = (*split.kept, *range(first_extra, first_extra + len(split.extras)))
        self._constants = [
            i for i, y in enumerate(outputs) if y and len(specs) + i not in split.varying
        ]
        self._stale_if_differentiated = [
            i for i, number in enumerate(split.extras, len(split.kept)) if number in split.varying
        ]
        self._passed = split.passed
        self._computed = tuple(i for i in wanted if i not in dict(split.passed))
        # A gradient takes the layout of the first tensor of its shape. A mean's would find none.
        shapes = {spec.shape for spec in [*map((specs + outputs).__getitem__, split.kept)] if spec}
        shapes |= {y.shape for y in outputs if y}
        unmatched = [x for i in self._computed if (x := specs[i]) and x.shape not in shapes]
        self._layout_specs = [spec for spec in unmatched if not is_c_order(spec)]
        self.backward_op = partition.backward_op(
            op, split, specs, self._computed, len(self._layout_specs)
        )
        self._strides: list[Any] | None = None

    def forward(self, ctx: Any, inputs: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
        made = run(self.forward_op, inputs)
        outputs = made[: self._outputs]
        every = inputs + (None,) * (self._inputs - len(inputs)) + made
        ctx.save_for_backward(*[every[place] for place in self._saved])
        ctx.set_materialize_grads(False)
        if self._constants:
            ctx.mark_non_differentiable(*[outputs[i] for i in self._constants])
        if self._strides is None:
            self._strides = [None if y is None else tuple(map(int, y.stride())) for y in outputs]
        return outputs

    def backward(self, ctx: Any, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        gradients: list[Tensor | None] = [None] * (len(ctx.needs_input_grad) - 1)
        for position, output in self._passed:
            gradients[position] = cotangents[output]
        given = [g for g in cotangents if g is not None]
        if not (self._computed and given):
            return gradients
        if self._is_guarded and not self.guards.hold():
            with naming(self.name):
                raise BadValue("a value that the op reads has changed since the forward pass")

        # An expanded or transposed cotangent is copied once, rather than read with bad strides.
        cotangents = [
            g if g is None or g.stride() == strides else tensor_checks.with_strides(g, strides)
            for g, strides in zip(cotangents, self._strides or (), strict=True)
        ]
        saved = list(ctx.saved_tensors)
        if torch.is_grad_enabled():
            for place in self._stale_if_differentiated:
                saved[place] = None
        layouts = [tensor_checks.empty(spec, given[0].device) for spec in self._layout_specs]
        found = call(self.backward_op, (*layouts, *saved, *cotangents))
        for position, gradient in zip(self._computed, found, strict=True):
            gradients[position] = gradient
        return gradients


class _PairCache:
    """The `OpPair`s in memory. Registering a rule drops them, as it does kernels."""

    def __init__(self) -> None:
        self.by_call: dict[Hashable, OpPair] = {}
        memory_cache.dependants.add(self)

    def forget(self) -> None:
        self.by_call = {}


_pairs = _PairCache()


class _OpFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pair: OpPair, *inputs: Any) -> tuple[Tensor | None, ...]:
        ctx.pair = pair
        return pair.forward(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.pair.backward(ctx, cotangents)


#: `apply(pair, *inputs)`.
apply = direct_apply(_OpFunction)


def needs_grad(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any_requires_grad(*inputs)


def call(op: Op, inputs: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
    """The op's outputs, with autograd."""
    return apply(pair_for(op, inputs), *inputs) if needs_grad(inputs) else run(op, inputs)


def pair_for(op: Op, inputs: Sequence[Any]) -> OpPair:
    try:
        key: Hashable = (op._definition, op._key, torch.is_grad_enabled(), *map(_cache_key, inputs))
        pair = _pairs.by_call.get(key)
    except (TypeError, RuntimeError):  # Symbolic sizes, or a tensor with no strides.
        key = pair = None
    if pair and (not pair._is_guarded or pair.guards.hold()):
        return pair
    with naming(op._definition.name), LOCK:
        specs = tensor_checks.specs_of(op, inputs)
        wanted = tuple(i for i, x in enumerate(inputs) if needs_grad([x]))
        key = key or (op._definition, op._key, specs, wanted)
        pair = _pairs.by_call.get(key)
        if not (pair and pair.guards.hold()):
            if len(_pairs.by_call) >= _MAX_PAIRS:
                _pairs.forget()
            pair = _pairs.by_call[key] = OpPair(op, specs, wanted)
        return pair


def _cache_key(x: Any) -> object:
    if type(x) in PLAIN_TYPES or isinstance(x, Tensor):
        return x.shape, x.stride(), x.dtype, x.requires_grad
    return (int, -(2**31) <= x < 2**31) if type(x) is int else type(x)
