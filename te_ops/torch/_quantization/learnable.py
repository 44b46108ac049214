"""PyTorch's fake-quantise module whose scale and zero point are trained."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from te_ops import _torch_internals
from te_ops.ops._qat.learnable import learn_and_quantize, learn_and_quantize_grad
from te_ops.torch._quantization.fake_quantize import Quantizer, state_outputs


class _Learn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor, module: "LearnableFakeQuantize"
    ) -> Tensor:
        # As in PyTorch, the parameters are set behind autograd's back.
        *buffers, scale, zero_point = module.state(x)
        state = *buffers, scale.data, zero_point.data
        y, scale, zero_point, *_ = learn_and_quantize(
            x,
            module.eps,
            *state,
            out=(None, None, None, *state_outputs(state)),
            observer=module.settings(),
            axis=module.axis(),
            skip_nonfinite=module.skip_nonfinite,
        )
        ctx.save_for_backward(x, scale, zero_point)
        ctx.factor = (x.numel() * module.quant_max) ** -0.5 if module.use_grad_scaling else 1.0
        ctx.grid = {"quant_min": module.quant_min, "quant_max": module.quant_max}
        ctx.grid["axis"] = module.axis()
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, *used = ctx.saved_tensors
        dx, dscale, dzero_point = learn_and_quantize_grad(x, dy, *used, ctx.factor, **ctx.grid)
        return dx, dscale.view(-1), dzero_point.view(-1), None


class LearnableFakeQuantize(Quantizer, _torch_internals.LearnableFakeQuantize):
    stock = _torch_internals.LearnableFakeQuantize
    observer_switch = "static_enabled"

    @classmethod
    def objection(cls, module: nn.Module) -> str | None:
        if getattr(module.activation_post_process, "reduce_range", False):
            return "its observer has reduce_range, and so other codes than it has itself"
        return super().objection(module)

    def quantize(self, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
        x = x if residual is None else x + residual
        return _Learn.apply(x.relu() if relu else x, self.scale, self.zero_point, self)
