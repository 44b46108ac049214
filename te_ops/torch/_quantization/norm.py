"""The batch norm, ReLU and output quantiser of a fused layer, as one autograd node."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from te_ops._torch_internals import BatchNormBase, buffers_of
from te_ops.ops._qat.activations import normalise_and_quantize, normalise_and_quantize_grad
from te_ops.torch._core.eager import can_run_kernels, constant, dense, direct_apply
from te_ops.torch._quantization.fake_quantize import Quantizer, state_outputs
from te_ops.torch._quantization.native import along, fold, round_natively

if TYPE_CHECKING:
    from te_ops.torch._quantization.layers import Layer


class _NormaliseAndQuantize(torch.autograd.Function):
    """quantizer(relu(bn(x))). Of the full-size tensors, only x is saved for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        bias: Tensor | None,
        std: Tensor,
        bn: BatchNormBase,
        quantizer: Quantizer | None,
        layer: "Layer",
    ) -> Tensor:
        buffers, ctx.training = buffers_of(bn), bn.training
        running = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
        state, observer = (quantizer.state(x), quantizer.settings()) if quantizer else ((), None)
        y, *kept = normalise_and_quantize(
            x,
            gamma,
            beta,
            bias,
            std,
            *running,
            None if bn.momentum is None else constant(float(bn.momentum), x.device),
            *state,
            out=(*[None] * 5, *(running if ctx.training else [None] * 3), *state_outputs(state)),
            observer=observer,
            training=ctx.training,
            epsilon=bn.eps,
            relu=layer.relu,
            skip_nonfinite=layer.skip_nonfinite,
        )
        ctx.save_for_backward(x, bias, gamma, beta, std, *kept[:4])
        ctx.settings = {"codes": observer and observer[:2], "epsilon": bn.eps, "relu": layer.relu}
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, bias, *small = ctx.saved_tensors
        if torch.is_grad_enabled() or not can_run_kernels(dy):
            found = _differentiable_gradients(ctx, dy, x, bias, *small)
        else:
            found = normalise_and_quantize_grad(
                x,
                dense(dy, x),
                *small,
                training=ctx.training,
                with_bias=bias is not None,
                **ctx.settings,
            )
        return *found, None, None, None, None


normalised_output = direct_apply(_NormaliseAndQuantize)


def _differentiable_gradients(
    ctx: Any, dy: Tensor, x: Tensor, bias: Tensor | None, *small: Tensor
) -> list[Tensor | None]:
    """The same gradients from PyTorch's operators, for a second derivative."""
    gamma, beta, std, centre, variance = small[:5]
    records, epsilon = torch.is_grad_enabled(), ctx.settings["epsilon"]
    with torch.enable_grad():
        # x depends on gamma too. New nodes keep that path out of these partial derivatives.
        x, gamma, beta = (v.view_as(v) for v in (x, gamma, beta))
        bias = None if bias is None else bias.view_as(bias)
        factor, _ = fold(gamma, std)
        unscaled = x / along(1, factor, x)
        if bias is not None:
            # The centre has its value in it already.
            unscaled = unscaled + along(1, bias - bias.detach(), x)
        mean, var = (None, None) if ctx.training else (centre / factor.detach(), variance)
        y = functional.batch_norm(unscaled, mean, var, gamma, beta, ctx.training, 0.0, epsilon)
    wanted = ctx.needs_input_grad[:4]
    inputs = zip((x, gamma, beta, bias), wanted, strict=True)
    sources = [v for v, is_wanted in inputs if is_wanted and v is not None]
    g = torch.where(_gradient_mask(x, *small, **ctx.settings), dy, 0).to(y.dtype)
    found = iter(torch.autograd.grad(y, sources, g, create_graph=records))
    return [next(found) if is_wanted else None for is_wanted in wanted]


@torch.no_grad()
def _gradient_mask(
    x: Tensor, *small: Tensor, codes: tuple[int, int] | None, epsilon: float, relu: bool
) -> Tensor:
    """Where the gradient reaches the batch norm, computed in the kernel's order to round alike."""
    gamma, beta, std, centre, variance, scale, zero_point = small
    slope = gamma / (torch.sqrt(variance + epsilon) * fold(gamma, std)[0])
    normalised = (x - along(1, centre, x)) * along(1, slope, x) + along(1, beta, x)
    passes = normalised > 0 if relu else torch.ones_like(x, dtype=torch.bool)
    return passes & round_natively(normalised, scale, zero_point, codes)[1] if codes else passes
