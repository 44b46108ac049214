"""PyTorch's fake-quantise modules, with one kernel call in each direction."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.ao import quantization

from te_ops._errors import BadValue
from te_ops._torch_internals import buffers_of, children_of, has_hooks
from te_ops.ops._qat.activations import quantize_activation, quantize_activation_grad
from te_ops.ops._qat.quantizer import UPDATED
from te_ops.ops._quantize.affine_grid import LARGEST_CODE
from te_ops.torch._core.eager import HALVES, can_run_kernels, direct_apply
from te_ops.torch._core.replacement import Replacement

_OBSERVERS = (
    quantization.MovingAverageMinMaxObserver,
    quantization.MovingAveragePerChannelMinMaxObserver,
    quantization.MinMaxObserver,
    quantization.PerChannelMinMaxObserver,
)
_SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)
_PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric)
_DTYPES = (torch.float32, *HALVES)


def can_quantize(x: Tensor) -> bool:
    return can_run_kernels(x) and x.dtype in _DTYPES and x.numel() > 0


def refuse_nonfinite(layer_name: str, suspects: dict[str, Tensor]) -> NoReturn:
    """Raises an error that names the tensor whose inf or NaN reached the layer's weight."""
    problem = "its weight is not finite once the batch norm is folded into it"
    for name, tensor in reversed(suspects.items()):
        if not tensor.isfinite().all():
            problem = f"its {name} holds {'NaN' if tensor.isnan().any() else 'inf'}"
    raise BadValue(f"layer {layer_name or '(the model itself)'!r} cannot be quantised: {problem}")


class Quantizer(quantization.FakeQuantizeBase, Replacement):
    """The base of the accelerated fake-quantise modules."""

    scale: Tensor
    zero_point: Tensor
    qscheme: torch.qscheme
    ch_axis: int

    fused = False
    observers: tuple[type[nn.Module], ...] = _OBSERVERS
    observer_switch = "observer_enabled"

    @classmethod
    def objection(cls, module: nn.Module) -> str | None:
        observer = children_of(module)["activation_post_process"]
        if type(observer) not in cls.observers:
            return f"te-ops has no kernel for its {type(observer).__name__}"
        if observer.qscheme == torch.per_channel_affine_float_qparams:
            return "its zero points are not integers"
        if observer.dtype.is_floating_point:
            return f"it quantises to {observer.dtype}"
        if max(-observer.quant_min, observer.quant_max) > LARGEST_CODE:
            return "its codes have more than 24 bits"
        if module.scale.dtype != torch.float32:
            return f"its scale is {module.scale.dtype}, not float32"
        return None

    def is_usable(self) -> bool:
        """Whether the kernels still apply: a model may be cast or hooked after `accelerate`."""
        observer = children_of(self)["activation_post_process"]
        return self.scale.dtype is torch.float32 and not has_hooks(observer)

    def axis(self) -> int | None:
        return self.ch_axis if self.qscheme in _PER_CHANNEL else None

    def settings(self) -> tuple[Any, ...]:
        """The fields of the kernels' `Observer`."""
        observer = children_of(self)["activation_post_process"]
        symmetric = observer.qscheme in _SYMMETRIC
        return (
            int(observer.quant_min),
            int(observer.quant_max),
            vars(observer).get("averaging_constant"),
            self.fused,
            symmetric,
            _symmetric_zero_point(observer) if symmetric else 0,
        )

    def state(self, x: Tensor) -> tuple[Any, ...]:
        """The fields of the kernels' `State`. Its last `UPDATED` are for `out=` as well."""
        own, observed = buffers_of(self), buffers_of(children_of(self)["activation_post_process"])
        updated: tuple[Tensor, ...]
        updated = observed["min_val"], observed["max_val"], self.scale, self.zero_point
        if not updated[0].numel():
            updated = self._first_channels(updated, x.shape[self.ch_axis])
        return own["fake_quant_enabled"], own[self.observer_switch], observed["eps"], *updated

    def _first_channels(self, buffers: tuple[Tensor, ...], channels: int) -> tuple[Tensor, ...]:
        """Resizes the per-channel buffers, which get their size from the first batch."""
        low, high, *grid = buffers
        if not self.fused and not buffers_of(self)[self.observer_switch]:
            # To PyTorch's observer only an empty range means that it has seen nothing.
            low, high = low.clone(), high.clone()
            grid = [value.detach().expand(channels).clone() for value in grid]
        with torch.inference_mode(low.is_inference()):
            for value in grid:
                value.data = value.detach().expand(channels).clone()
            low.data, high.data = (low.new_full([channels], end) for end in (math.inf, -math.inf))
        return low, high, *grid

    def forward(self, X: Tensor) -> Tensor:
        if not (can_quantize(X) and self.is_usable()):
            return self._natively(X)
        layer, _, role = self.layer_name.rpartition(".")
        if role == "weight_fake_quant" and X.is_cpu and not X.isfinite().all():
            refuse_nonfinite(layer, {"weight": X})
        return self.quantize(X)

    def _natively(self, x: Tensor) -> Tensor:
        """PyTorch's own forward, extended to 16-bit inputs and `skip_nonfinite`."""
        if x.dtype in HALVES and self.scale.dtype is torch.float32:
            return self._natively(x.float()).to(x.dtype)
        if not self.skip_nonfinite:
            return self.stock.forward(self, x)
        observing = buffers_of(self)[self.observer_switch]
        before = observing.clone()
        observing.mul_(x.isfinite().all())
        try:
            return torch.where(x.isnan(), x, self.stock.forward(self, x))
        finally:
            observing.copy_(before)

    def quantize(self, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
        """Observes and fake-quantises relu(x + residual), in one kernel."""
        return _quantize(x, residual, self, relu, torch.is_grad_enabled())


def _symmetric_zero_point(observer: Any) -> int:
    if observer.dtype in (torch.quint8, torch.uint8):
        middle = (observer.quant_min + observer.quant_max) // 2
        return middle if observer.has_customized_qrange else 128
    return 2**15 if observer.dtype == torch.uint16 else 0


def state_outputs(state: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """The part of a quantiser's state that goes in `out=`."""
    return (None,) * UPDATED if not state or state[-UPDATED] is None else state[-UPDATED:]


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, module: Quantizer, relu: bool, records: bool
    ) -> Tensor:
        state = module.state(x)
        y, passes, *_ = quantize_activation(
            x,
            residual,
            *state,
            out=(None, None, *state_outputs(state)),
            observer=module.settings(),
            axis=module.axis(),
            relu=relu,
            with_mask=records and any(ctx.needs_input_grad),
            skip_nonfinite=module.skip_nonfinite,
        )
        ctx.save_for_backward(passes)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (passes,) = ctx.saved_tensors
        if torch.is_grad_enabled() or not can_run_kernels(dy):
            dx = torch.where(passes, dy, 0)
        else:
            dx = quantize_activation_grad(passes, dy)
        return dx, dx if ctx.needs_input_grad[1] else None, None, None, None


_quantize = direct_apply(_Quantize)


class FakeQuantize(Quantizer, quantization.FakeQuantize):
    stock = quantization.FakeQuantize


class FusedMovingAvgObsFakeQuantize(Quantizer, quantization.FusedMovingAvgObsFakeQuantize):
    stock = quantization.FusedMovingAvgObsFakeQuantize
    fused = True


class FixedQParamsFakeQuantize(Quantizer, quantization.FixedQParamsFakeQuantize):
    stock = quantization.FixedQParamsFakeQuantize
    observers = (quantization.FixedQParamsObserver,)

    def settings(self) -> tuple[Any, ...]:
        return self.activation_post_process.quant_min, self.activation_post_process.quant_max

    def state(self, x: Tensor) -> tuple[Any, ...]:
        return self.fake_quant_enabled, None, None, None, None, self.scale, self.zero_point


FUSIBLE = (FakeQuantize, FusedMovingAvgObsFakeQuantize, FixedQParamsFakeQuantize)


def fusible(module: Any, *axes: int | None) -> Quantizer | None:
    """The module, if it quantises along one of `axes` and can be fused into a layer's kernel."""
    fits = type(module) in FUSIBLE and module.axis() in axes
    return module if fits and module.is_usable() and not has_hooks(module) else None
