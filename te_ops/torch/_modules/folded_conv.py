"""A convolution and its batch norm, trained with the weight that inference will use."""

from typing import Any

import torch
from torch import Tensor, nn

from te_ops import ops
from te_ops._errors import BadType, BadValue, naming
from te_ops._torch_internals import conv_forward
from te_ops.ops._core.checks import check_flag, check_integer, check_number
from te_ops.torch._bridge.wrapped import wrap
from te_ops.torch._core.eager import widen
from te_ops.torch._core.state import Tracking
from te_ops.torch._modules.min_max import FakeQuantWithMinMax

_statistics = wrap(ops.batch_norm_fold)
_fold_weight = wrap(ops.correction_mul)
_correct_output = wrap(ops.batch_norm_fold2)

_NEVER = 2**62
_GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")


class FoldedConv2d(Tracking, nn.Conv2d):
    """Conv2d and BatchNorm2d, with gamma/running_std folded into the weight before it is quantised.

    The first `freeze_bn` training calls, or all if it is None, normalise by the batch's statistics,
    which take a second convolution. Later ones use the running statistics and leave them alone.
    `eps` and `momentum` are BatchNorm2d's. `weight_quantizer` is a module; the default is
    `FakeQuantWithMinMax` for each output channel. Other keywords are Conv2d's.
    """

    running_mean: Tensor
    running_var: Tensor
    step: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] = 0,
        *,
        eps: float = 1e-5,
        momentum: float = 0.1,
        freeze_bn: int | None = None,
        weight_quantizer: nn.Module | None = None,
        skip_nonfinite: bool = False,
        **convolution: Any,
    ) -> None:
        with naming(type(self).__name__):
            check_number(0, eps=eps)
            check_number(0, 1, momentum=momentum)
            check_integer(0, _NEVER, freeze_bn=0 if freeze_bn is None else freeze_bn)
            check_flag(skip_nonfinite=skip_nonfinite)
            if convolution.pop("bias", False):
                raise BadValue("bias must be False, since `beta` is the bias")
            if not isinstance(weight_quantizer, nn.Module | None):
                raise BadType(f"weight_quantizer must be a module, got {weight_quantizer!r}")
        sizes = in_channels, out_channels, kernel_size, stride, padding
        super().__init__(*sizes, bias=False, **convolution)
        self.eps, self.momentum, self.freeze_bn = eps, momentum, freeze_bn
        self.skip_nonfinite = skip_nonfinite
        self.gamma = nn.Parameter(self.weight.new_ones(out_channels))
        self.beta = nn.Parameter(self.weight.new_zeros(out_channels))
        self.register_buffer("running_mean", widen(self.weight.new_zeros(out_channels)))
        self.register_buffer("running_var", widen(self.weight.new_ones(out_channels)))
        self.register_buffer("step", self.weight.new_zeros((), dtype=torch.int64))
        if weight_quantizer is None:
            weight_quantizer = FakeQuantWithMinMax(
                channels=out_channels, skip_nonfinite=skip_nonfinite
            )
        self.weight_quantizer = weight_quantizer.to(self.weight.device)

    @classmethod
    def from_float(cls, conv: nn.Conv2d, bn: nn.BatchNorm2d, **options: Any) -> "FoldedConv2d":
        """A module with copies of a trained pair's values. `options` go to the constructor."""
        with naming(f"{cls.__name__}.from_float"):
            if not (isinstance(conv, nn.Conv2d) and isinstance(bn, nn.BatchNorm2d)):
                got = f"{type(conv).__name__} and {type(bn).__name__}"
                raise BadType(f"expected a Conv2d and a BatchNorm2d, got {got}")
            if (
                bn.running_mean is None
                or bn.running_var is None
                or bn.num_features != conv.out_channels
            ):
                raise BadValue(
                    f"`bn` must have running statistics for {conv.out_channels} channels, got {bn}"
                )
        settings = {name: getattr(conv, name) for name in _GEOMETRY}
        settings |= {"device": conv.weight.device, "dtype": conv.weight.dtype}
        settings |= {"eps": bn.eps, "momentum": bn.momentum}
        module = cls(conv.in_channels, conv.out_channels, **settings | options)
        with torch.no_grad():
            module.weight.data = conv.weight.to(module.weight, copy=True)
            module.running_var.copy_(bn.running_var)
            module.running_mean.copy_(bn.running_mean - (0 if conv.bias is None else conv.bias))
            for target, source in (module.gamma, bn.weight), (module.beta, bn.bias):
                if source is not None:
                    target.copy_(source)
        return module.train(conv.training)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 4:
            raise BadValue(
                f"{type(self).__name__}: expected a 4-D input, got shape {tuple(x.shape)}"
            )
        if self._may_use_batch():
            freeze_bn = _NEVER if self.freeze_bn is None else self.freeze_bn
            stats = _statistics(
                conv_forward(self, x, self.weight, None),
                self.running_mean,
                self.running_var,
                self.step,
                momentum=1 - self.momentum,
                epsilon=self.eps,
                freeze_bn=freeze_bn,
            )
            batch = stats.batch_std, stats.batch_mean
            running = stats.running_std.detach(), stats.running_mean.detach()
            self._update(
                (self.running_mean, stats.new_mean), (self.running_var, stats.new_variance)
            )
        else:
            freeze_bn = 0
            batch = running = self._running_std(), self.running_mean
        y = conv_forward(self, x, self._quantized_weight(running[0]), None)
        affine = widen(self.beta), widen(self.gamma)
        y = _correct_output(y, *affine, *batch, *running, self.step, freeze_bn=freeze_bn)
        if self.training:
            self.step.add_(1)
        return y

    @torch.no_grad()
    def folded(self) -> tuple[Tensor, Tensor]:
        """The weight and bias with which a plain convolution gives this module's eval output."""
        for name, value in self.state_dict().items():
            if isinstance(value, Tensor) and not value.isfinite().all():
                found = "NaN" if value.isnan().any() else "an infinity"
                raise BadValue(
                    f"{type(self).__name__}({self.extra_repr()}): `{name}` holds {found}"
                )
        std, was_training = self._running_std(), self.weight_quantizer.training
        self.weight_quantizer.eval()
        try:
            weight = self._quantized_weight(std)
        finally:
            self.weight_quantizer.train(was_training)
        return weight, (self.beta - self.gamma * self.running_mean / std).to(weight.dtype)

    def extra_repr(self) -> str:
        own = f"eps={self.eps}, momentum={self.momentum}, freeze_bn={self.freeze_bn}"
        return f"{super().extra_repr()}, {own}"

    def _may_use_batch(self) -> bool:
        """Whether this call may need the batch's statistics.

        Reading `step` would stall a GPU or break a graph, so there the kernels compare it instead.
        """
        if not self.training or self.freeze_bn == 0:
            return False
        if self.freeze_bn is None or torch.compiler.is_compiling() or not self.step.is_cpu:
            return True
        return int(self.step) < self.freeze_bn

    def _running_std(self) -> Tensor:
        return (self.running_var + self.eps).sqrt()

    def _quantized_weight(self, running_std: Tensor) -> Tensor:
        return self.weight_quantizer(_fold_weight(self.weight, widen(self.gamma), running_std))
