"""Calls an op under autograd, through a forward and a backward op."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from te_ops._errors import BadValue, Error, naming
from te_ops._frontend.results import flatten
from te_ops._jit import dynamic, memory_cache
from te_ops._jit.op import Op
from te_ops._runtime.lock import LOCK
from te_ops._spec import Spec, Specs, is_c_order, specs_at
from te_ops._symbolic.size import as_symbol
from te_ops._torch_internals import any_requires_grad
from te_ops.torch._bridge import partition, splits, sym_ints
from te_ops.torch._bridge.library import request_for, run
from te_ops.torch._bridge.partition import Split
from te_ops.torch._core import tensor_checks
from te_ops.torch._core.eager import PLAIN_TYPES, direct_apply

_MAX_PAIRS = 4096


class OpPair:
    """The forward and backward ops of one split, and the tensors saved between."""

    def __init__(self, op: Op, split: Split, wanted: tuple[int, ...]) -> None:
        specs, outputs = split.domain.inputs, flatten(split.form)
        self.name, self.split = op._definition.name, split
        self.is_guarded = bool(split.guards)
        self.input_count, self.output_count = len(specs), len(outputs)
        first_extra = len(specs) + len(outputs)

        #: The positions of the saved tensors among the inputs, the outputs and the extras.
        self.saved = (*split.kept, *range(first_extra, first_extra + len(split.extras)))
        self.constants = [
            i for i, y in enumerate(outputs) if y and len(specs) + i not in split.varying
        ]
        self.stale_if_differentiated = [
            i for i, number in enumerate(split.extras, len(split.kept)) if number in split.varying
        ]
        self.computed = tuple(i for i in wanted if i not in dict(split.passed))
        self.unread = _unread_specs(split, self.computed)
        self.forward_op = partition.forward_op(op, split)
        self.backward_op = partition.backward_op(op, split, self.computed, self.unread)

    def start(self, specs: Specs, device: torch.device) -> None:
        """Have both kernels built side by side, for a cotangent of the first output that varies."""
        varying = (i for i in range(self.output_count) if len(specs) + i in self.split.varying)
        if not self.computed or (first := next(varying, None)) is None:
            return
        with contextlib.suppress(Error):  # If the call needs what has failed, it says so.
            forward = dynamic.start(request_for(self.forward_op, specs, device))
            made = forward.signature.at(forward.domain.extents(specs) or {}).outputs
            unread = specs_at(self.unread, self.split.domain.extents(specs) or {})
            saved = [(specs + made)[place] for place in self.saved]
            cotangents = [made[i] if i == first else None for i in range(self.output_count)]
            dynamic.start(request_for(self.backward_op, (*unread, *saved, *cotangents), device))


def _unread_specs(split: Split, computed: Sequence[int]) -> tuple[Spec, ...]:
    """The tensors that the backward op takes only for their shapes and memory orders."""
    specs = split.domain.inputs
    kept = [spec for spec in split.saved_specs()[: len(split.kept)] if spec]
    # A gradient takes the layout of the first tensor of its shape. A mean's would find none.
    shapes = {spec.shape for spec in (*kept, *flatten(split.form)) if spec}
    unmatched = [x for i in computed if (x := specs[i]) and x.shape not in shapes]
    unread = [spec for spec in unmatched if not is_c_order(spec)]
    # Each extent must be some tensor's axis. A call finds its fast path by the first one's shape.
    inputs = sorted(filter(None, specs), key=lambda spec: -len(_extents_among([spec])))
    if not _extents_among(inputs[:1]) <= _extents_among([*unread, *kept][:1]):
        unread.insert(0, _thin(inputs[0]))
    for spec in inputs:
        if not _extents_among([spec]) <= _extents_among([*unread, *kept]):
            unread.append(_thin(spec))
    return tuple(unread)


def _extents_among(specs: Sequence[Spec]) -> set[int]:
    return {n for spec in specs for n in spec.shape if as_symbol(n)}


def _thin(spec: Spec) -> Spec:
    """A small one that shows the same extents. Its memory is never touched."""
    return Spec([n if as_symbol(n) else 1 for n in spec.shape], "uint8", order=spec.order)


class SizedPair:
    """An `OpPair` at one value of each extent, which under a tracer may be a SymInt."""

    def __init__(self, pair: OpPair, extents: sym_ints.Bindings) -> None:
        self.pair, self.form, self.guards = pair, pair.split.form, pair.split.guards
        self._unread = [
            tensor_checks.allocator(sym_ints.shape_at(x, extents), x.dtype, x.order)
            for x in pair.unread
        ]
        self._strides: list[Any] | None = None

    def forward(self, ctx: Any, inputs: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
        pair = self.pair
        made = run(pair.forward_op, inputs)
        outputs = made[: pair.output_count]
        every = inputs + (None,) * (pair.input_count - len(inputs)) + made
        ctx.save_for_backward(*[every[place] for place in pair.saved])
        ctx.set_materialize_grads(False)
        if pair.constants:
            ctx.mark_non_differentiable(*[outputs[i] for i in pair.constants])
        if self._strides is None:
            self._strides = [None if y is None else y.stride() for y in outputs]
        return outputs

    def backward(self, ctx: Any, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        pair = self.pair
        gradients: list[Tensor | None] = [None] * (len(ctx.needs_input_grad) - 1)
        for position, output in pair.split.passed:
            gradients[position] = cotangents[output]
        given = [g for g in cotangents if g is not None]
        if not (pair.computed and given):
            return gradients
        if pair.is_guarded and not self.guards.hold():
            with naming(pair.name):
                raise BadValue("a value that the op reads has changed since the forward pass")

        # An expanded or transposed cotangent is copied once, rather than read with bad strides.
        cotangents = [
            g if g is None or g.stride() == strides else tensor_checks.with_strides(g, strides)
            for g, strides in zip(cotangents, self._strides or (), strict=True)
        ]
        saved = list(ctx.saved_tensors)
        if torch.is_grad_enabled():
            for place in pair.stale_if_differentiated:
                saved[place] = None
        unread = [allocate(device=given[0].device) for allocate in self._unread]
        found = call(pair.backward_op, (*unread, *saved, *cotangents))
        for position, gradient in zip(pair.computed, found, strict=True):
            gradients[position] = gradient
        return gradients


class _PairCache:
    """The pairs in memory. Registering a rule drops them, as it does kernels."""

    def __init__(self) -> None:
        self.forget()
        memory_cache.dependants.add(self)

    def forget(self) -> None:
        self.by_call: dict[Hashable, SizedPair] = {}
        #: By the identity of the split, which the pair keeps alive.
        self.by_split: dict[int, OpPair] = {}


_pairs = _PairCache()


class _OpFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pair: SizedPair, *inputs: Any) -> tuple[Tensor | None, ...]:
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


def pair_for(op: Op, inputs: Sequence[Any]) -> SizedPair:
    try:
        modes = torch.is_grad_enabled(), memory_cache.is_recording()
        key: Hashable = (op._definition, op._key, modes, *map(_cache_key, inputs))
        sized = _pairs.by_call.get(key)
    except (TypeError, RuntimeError):  # Symbolic sizes, or a tensor with no strides.
        key = sized = None
    if sized and (not sized.pair.is_guarded or sized.guards.hold()):
        return sized
    wanted = tuple(i for i, x in enumerate(inputs) if needs_grad([x]))
    with LOCK:
        split, specs, extents = splits.find(op, inputs, wanted)
        if not (pair := _pairs.by_split.get(id(split))):
            if len(_pairs.by_split) >= _MAX_PAIRS:
                _pairs.forget()
            pair = _pairs.by_split[id(split)] = OpPair(op, split, wanted)
            if not tensor_checks.is_intercepted(inputs):
                pair.start(specs, tensor_checks.device_of(inputs))
        sized = SizedPair(pair, extents)
        if key:
            if len(_pairs.by_call) >= _MAX_PAIRS:
                _pairs.by_call = {}
            _pairs.by_call[key] = sized
        return sized


def _cache_key(x: Any) -> object:
    if type(x) in PLAIN_TYPES:
        return x.shape, x.stride(), x.dtype, x.requires_grad
    if isinstance(x, Tensor):
        return x.shape, x.stride(), x.dtype, x.requires_grad, type(x)
    return (int, -(2**31) <= x < 2**31) if type(x) is int else type(x)
