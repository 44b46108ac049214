"""A convolution or a matrix product with a weight that is folded, observed and rounded."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from te_ops.ops._qat.weights import observe_weight, round_weight, round_weight_grad, weight_range
from te_ops.torch._core.eager import can_run_kernels, dense, direct_apply
from te_ops.torch._quantization.fake_quantize import Quantizer, state_outputs
from te_ops.torch._quantization.native import along, fold, round_natively

if TYPE_CHECKING:
    from te_ops.torch._quantization.layers import Layer

# A rounded weight is kept for the backward pass only if the layer's input and output, which float
# training keeps too, are this many times its size. Otherwise it is rounded again.
_KEEP_RATIO = 12
# Up to this many weights, PyTorch finds their ranges in microseconds and saves a compilation.
# Beyond it, the page faults of a fresh tensor to round into cost more than the rounding.
_FEW_WEIGHTS = 1 << 16

_Gradients = tuple[Tensor | None, ...]


class Convolution(NamedTuple):
    """The arguments that ATen's convolution and its gradient share."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(x, weight, bias, *self)

    def backward(self, dy: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> _Gradients:
        bias_shape = weight.shape[:1] if wanted[2] else None
        return torch.ops.aten.convolution_backward.default(dy, x, weight, bias_shape, *self, wanted)


class MatrixProduct:
    """A linear layer on a 2-D input, with the methods of `Convolution`."""

    forward = staticmethod(functional.linear)

    @staticmethod
    def backward(dy: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> _Gradients:
        return (
            dy @ weight if wanted[0] else None,
            dy.T @ x if wanted[1] else None,
            dy.sum(0) if wanted[2] else None,
        )


class _QuantizedProduct(torch.autograd.Function):
    """product(x, quantised weight) + bias. `gamma` and `std` are of a batch norm to fold in."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gamma: Tensor | None,
        std: Tensor | None,
        quantizer: Quantizer,
        product: Convolution | type[MatrixProduct],
        layer: "Layer",
    ) -> Tensor:
        ctx.product = product
        state, observer = quantizer.state(weight), quantizer.settings()
        finite, scale, zero_point, *_ = observe_weight(
            *_ranges(weight),
            gamma,
            std,
            *state,
            out=(None, None, None, *state_outputs(state)),
            observer=observer,
            axis=quantizer.axis(),
        )
        if x.is_cpu and not finite:
            layer.refuse_weight()
        ctx.codes, folding = observer[:2], (gamma, std, scale, zero_point)
        rounded = _round(weight, folding, ctx.codes, x.dtype)
        y = product.forward(x, rounded, bias)
        kept = None
        if rounded.numel() * _KEEP_RATIO <= x.numel() + y.numel():
            kept = rounded.clone() if _uses_scratch(weight) else rounded
        ctx.save_for_backward(x, kept, weight, *folding)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> _Gradients:
        x, rounded, weight, *folding = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, wants_gamma = ctx.needs_input_grad[:4]
        wanted = [wants_x, wants_weight or wants_gamma, wants_bias]
        if torch.is_grad_enabled() or not can_run_kernels(dy):
            found = _differentiable_gradients(ctx, dy, wanted, x, weight, *folding)
            return *found, None, None, None, None
        if rounded is None:
            rounded = _round(weight, folding, ctx.codes, x.dtype)
        dx, d_rounded, dbias = ctx.product.backward(dy, x, rounded, wanted)
        dweight = dgamma = None
        if wanted[1]:
            del rounded
            fits = d_rounded.dtype is weight.dtype and d_rounded.stride() == weight.stride()
            out = d_rounded if fits else torch.empty_like(weight), None
            dweight, dgamma = round_weight_grad(
                weight, d_rounded, *folding, out=out, codes=ctx.codes
            )
        return dx, dweight, dbias if wants_bias else None, dgamma, None, None, None, None


quantized_product = direct_apply(_QuantizedProduct)


class _Scratch(threading.local):
    """Memory that the layers take turns to use, so that it stays mapped and in the cache."""

    memory: torch.UntypedStorage | None = None

    def like(self, model: Tensor, dtype: torch.dtype) -> Tensor:
        size = model.numel() * dtype.itemsize
        if self.memory is None or self.memory.nbytes() < size:
            self.memory = torch.UntypedStorage(size, device="cpu")
        return model.new_empty(0, dtype=dtype).set_(self.memory, 0, model.shape, model.stride())


_scratch = _Scratch()


def _uses_scratch(weight: Tensor) -> bool:
    """Whether to round into `_scratch`. On a GPU, PyTorch's allocator reuses memory already."""
    return weight.is_cpu and weight.numel() > _FEW_WEIGHTS and dense(weight) is weight


def _ranges(weight: Tensor) -> tuple[Tensor, ...]:
    if weight.is_cpu and weight.numel() <= _FEW_WEIGHTS:
        within_channel = tuple(range(1, weight.ndim))
        return weight.amin(within_channel), weight.amax(within_channel)
    return weight_range(weight)


def _round(
    weight: Tensor, folding: Sequence[Tensor | None], codes: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    """The rounded weight. If it is in `_scratch`, it lasts until this thread's next call."""
    # PyTorch reads a memory format from the strides, even those of axes of length 1.
    allocate = _scratch.like if _uses_scratch(weight) else torch.empty_like
    out = allocate(weight, dtype=dtype)
    return round_weight(weight, *folding, out=out, codes=codes, dtype=str(dtype).split(".")[1])


def _differentiable_gradients(ctx: Any, dy: Tensor, wanted: list[bool], *saved: Any) -> _Gradients:
    """The same gradients from PyTorch's operators, for a second derivative."""
    x, weight, gamma, std, scale, zero_point = saved
    factor, vanishes = (torch.ones_like(scale), None) if gamma is None else fold(gamma, std)
    factor, scale, zero_point = (along(0, v, weight) for v in (factor, scale, zero_point))
    folded = weight * factor
    with torch.no_grad():
        value, passes = round_natively(folded, scale, zero_point, ctx.codes)
    rounded = value + torch.where(passes, folded - folded.detach(), 0)
    dx, d_rounded, dbias = ctx.product.backward(dy, x, rounded.to(x.dtype), wanted)
    dweight = dgamma = None
    if wanted[1]:
        d_folded = torch.where(passes, d_rounded, 0).to(weight.dtype)
        dweight = d_folded * factor
        if vanishes is not None:
            dfactor = (d_folded * weight).sum(tuple(range(1, weight.ndim)))
            dgamma = torch.where(vanishes, 0, dfactor / std)
    return dx, dweight, dbias if wanted[2] else None, dgamma
