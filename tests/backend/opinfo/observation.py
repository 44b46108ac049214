"""Runs a call, and keeps all that its caller can see."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

_NOTHING = contextlib.nullcontext()


class Call(NamedTuple):
    function: Callable
    #: `(args, kwargs)`
    arguments: tuple
    in_place: bool = False

    def map(self, change):
        return self._replace(arguments=pytree.tree_map_only(torch.Tensor, change, self.arguments))

    @property
    def tensors(self):
        return [x for x in pytree.tree_leaves(self.arguments) if isinstance(x, torch.Tensor)]

    def __str__(self):
        def brief(x):
            return f"{x.dtype}{[*x.shape]}/{x.stride() if is_plain(x) else x.layout}"

        text = str(self.map(brief).arguments).replace("torch.", "").replace("'", "")
        return "in place: " * self.in_place + text


def is_plain(x):
    return x.layout is torch.strided


def strides_of(x):
    """Those that tell where an element lies."""
    if not isinstance(x, torch.Tensor) or not is_plain(x) or not x.numel():
        return None
    return [step for n, step in zip(x.shape, x.stride(), strict=True) if n > 1]


def copy_of(x):
    """A leaf with the same values, strides and offset."""
    if not is_plain(x):
        return x.detach().clone().requires_grad_(x.requires_grad)
    copy = torch.empty(0, dtype=x.dtype, device=x.device)
    copy.set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


class Observation(NamedTuple):
    #: By name: the outputs, the inputs afterwards, the gradients, and facts about them.
    values: dict
    error: Exception | None = None
    is_random: bool = False


def apply(function, in_place, args, kwargs):
    """What is compiled. Autograd lets nothing write to a leaf, so that is copied first."""
    if in_place and args[0].requires_grad:
        args = (args[0].clone(), *args[1:])
    return function(*args, **kwargs)


def observe(call, run=apply, *, cotangent=None, forward=_NOTHING, backward=_NOTHING):
    """`cotangent` changes each random cotangent, and the last two surround their passes."""
    call, values = call.map(copy_of), {}
    torch.manual_seed(0)
    inputs, state = call.tensors, _random_state()
    try:
        with forward:
            outputs = pytree.tree_leaves(run(call.function, call.in_place, *call.arguments))
        is_random = not torch.equal(state, _random_state())
        tensors = [y for y in outputs if isinstance(y, torch.Tensor)]
        values |= {f"output {i}": y for i, y in enumerate(outputs)}
        values["aliases"] = _aliases([*inputs, *tensors])
        values["requires_grad"] = [y.requires_grad for y in tensors]
        leaves = [x for x in inputs if x.requires_grad]
        roots = [y for y in tensors if y.requires_grad and is_plain(y)]
        if leaves and roots:
            cotangents = [*map(cotangent or (lambda x: x), _cotangents(roots))]
            with backward:
                gradients = torch.autograd.grad(roots, leaves, cotangents, allow_unused=True)
            values |= {f"gradient {i}": g for i, g in enumerate(gradients)}
    except Exception as error:
        return Observation({}, error)
    return Observation(values | {f"input {i}": x for i, x in enumerate(inputs)}, None, is_random)


def _random_state():
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


def _cotangents(outputs):
    """They have the same values in every float dtype."""
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randn(y.shape, generator=generator, dtype=torch.float32) for y in outputs)
    return [x.bfloat16().to(y.device, y.dtype) for x, y in zip(drawn, outputs, strict=True)]


def _aliases(tensors):
    """For each tensor, the first that shares its memory, and how far it lies from that one."""
    firsts, found = {}, []
    for position, x in enumerate(tensors):
        key = x.untyped_storage().data_ptr() if is_plain(x) and x.numel() else -position - 1
        first = firsts.setdefault(key, position)
        found.append((first, first != position and x.data_ptr() - tensors[first].data_ptr()))
    return found


def fake_strides(call):
    """By name, the strides that PyTorch's fake tensors predict for the outputs."""
    with contextlib.suppress(Exception), FakeTensorMode() as mode, enable_python_dispatcher():
        outputs = apply(call.function, call.in_place, *call.map(mode.from_tensor).arguments)
        return {f"output {i}": strides_of(y) for i, y in enumerate(pytree.tree_leaves(outputs))}
    return {}


def in_float64(call, noise=0.0, seed=0):
    """The call's results without rounding, after each float is moved by up to `noise` of itself."""
    generator = torch.Generator().manual_seed(seed)

    def moved(x, share):
        if not x.is_floating_point() or not is_plain(x) or not noise:
            return x
        shifts = torch.rand(x.shape, generator=generator, dtype=torch.float64) * 2 - 1
        return (x * (1 + share * shifts.to(x.device))).to(x.dtype)

    def widen(x):
        wide = x.detach().double() if x.is_floating_point() else x.detach()
        return moved(wide, noise).requires_grad_(x.requires_grad)

    def widen_dtype(dtype):
        return torch.float64 if dtype.is_floating_point else dtype

    arguments = pytree.tree_map_only(torch.dtype, widen_dtype, call.map(widen).arguments)
    torch.set_default_dtype(torch.float64)
    try:
        return observe(
            call._replace(arguments=arguments),
            cotangent=lambda x: moved(x, noise),
            backward=_RoundedSteps(lambda x: moved(x, 2**-23)) if noise else _NOTHING,
        )
    finally:
        torch.set_default_dtype(torch.float32)


class _RoundedSteps(TorchDispatchMode):
    """A norm's or softmax's gradient by PyTorch's formula, with float32's error in each step.

    Its terms cancel, however well the whole is conditioned. Eager adds some of them in float64.
    """

    def __init__(self, rounded):
        super().__init__()
        self._rounded, self._is_inside = rounded, False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        cancels = "_norm_backward" in op.__name__ or "softmax_backward" in op.__name__
        if cancels and not self._is_inside and op in decomposition_table:
            self._is_inside = True
            try:
                with self:
                    return decomposition_table[op](*args, **(kwargs or {}))
            finally:
                self._is_inside = False
        result = op(*args, **(kwargs or {}))
        is_step = self._is_inside and not op.is_view and isinstance(result, torch.Tensor)
        return self._rounded(result) if is_step else result
