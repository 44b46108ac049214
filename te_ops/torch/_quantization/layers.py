"""The layers of a model from `prepare_qat`, each fused with its quantisers.

A layer fuses what it can at each call. A part that has hooks or is of another kind is called
instead, as PyTorch would call it.
"""

from typing import ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.ao.nn.quantized import FloatFunctional
from torch.nn import functional

from te_ops._torch_internals import (
    BatchNormBase,
    children_of,
    conv_forward,
    conv_pad_widths,
    convolves_twice,
    forward_hooks_of,
    has_hooks,
    observer_forward_hook,
)
from te_ops.torch._core.overlay import Overlay
from te_ops.torch._core.replacement import stock_type
from te_ops.torch._quantization.fake_quantize import (
    Quantizer,
    can_quantize,
    fusible,
    refuse_nonfinite,
)
from te_ops.torch._quantization.native import along, fold
from te_ops.torch._quantization.norm import normalised_output
from te_ops.torch._quantization.product import Convolution, MatrixProduct, quantized_product

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d


def _add_relu_quantize(
    quantizer: nn.Module | None, x: Tensor, residual: Tensor | None = None, *, relu: bool
) -> Tensor:
    """quantizer(relu(x + residual)), in one kernel if it can be."""
    fits = can_quantize(x) and _matches(residual, x)
    if fits and (fused := fusible(quantizer, None)):
        return fused.quantize(x, residual, relu)
    x = x if residual is None else torch.add(x, residual)
    x = functional.relu(x) if relu else x
    return x if quantizer is None else quantizer(x)


def _matches(other: Tensor | None, x: Tensor) -> bool:
    return other is None or (
        can_quantize(other)
        and other.shape == x.shape
        and other.dtype is x.dtype
        and other.get_device() == x.get_device()
        and 0 not in x.stride()  # PyTorch lays the sum out by both, if the first is expanded.
    )


class Functional(Overlay):
    """Fuses `FloatFunctional`'s sums with its quantiser. Its other methods would gain nothing."""

    stock = FloatFunctional
    methods = ("add", "add_relu")

    @classmethod
    def objection(cls, module: nn.Module) -> str | None:
        if not isinstance(module.activation_post_process, torch.ao.quantization.FakeQuantizeBase):
            return "it has no fake quantiser"
        return super().objection(module)

    @property
    def _quantizer(self) -> nn.Module | None:
        return children_of(self.module).get("activation_post_process")

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return _add_relu_quantize(self._quantizer, x, y, relu=False)

    def add_relu(self, x: Tensor, y: Tensor) -> Tensor:
        return _add_relu_quantize(self._quantizer, x, y, relu=True)


class Layer(Overlay):
    """A convolution or a linear layer, and perhaps a ReLU."""

    module: nn.Linear | _Conv
    relu: ClassVar[bool] = False
    #: Whether this does the work of the forward hook that quantised the output.
    took_hook = False

    @classmethod
    def objection(cls, module: nn.Module) -> str | None:
        if module.weight.dtype != torch.float32:
            return f"its weight is {module.weight.dtype}, not float32"
        if convolves_twice(module):
            return "it is set to PyTorch's slow path, which convolves twice"
        return super().objection(module)

    def adopt(self) -> None:
        # A hook that was put in front of this one expects the output before it is rounded.
        hooks = forward_hooks_of(self.module)
        self.took_hook = next(iter(hooks.values()), None) is observer_forward_hook
        if self.took_hook:
            del hooks[next(iter(hooks))]

    def release(self) -> None:
        if self.output_quantizer is not None:
            self.module.register_forward_hook(observer_forward_hook, prepend=True)

    @property
    def output_quantizer(self) -> nn.Module | None:
        return children_of(self.module).get("activation_post_process") if self.took_hook else None

    @property
    def _weight_fake_quant(self) -> nn.Module:
        return children_of(self.module)["weight_fake_quant"]

    def forward(self, input: Tensor) -> Tensor:
        module = self.module
        if quantizer := self._weight_quantizer(input):
            y = self._fused_product(input, quantizer, module.bias)
        else:
            y = self._product(input, self._weight_fake_quant(module.weight), module.bias)
        return _add_relu_quantize(self.output_quantizer, y, relu=self.relu)

    def refuse_weight(self) -> NoReturn:
        known = self.module.state_dict()
        names = ("weight", "bn.weight", "bn.running_var")
        refuse_nonfinite(self.layer_name, {name: known[name] for name in names if name in known})

    def _weight_quantizer(self, x: Tensor) -> Quantizer | None:
        """The weight's quantiser, if the kernels can take it and this input."""
        weight = self.module.weight
        if not (can_quantize(x) and can_quantize(weight) and weight.dtype is torch.float32):
            return None
        fits = x.ndim == weight.ndim or (weight.ndim == 2 and x.ndim > 0)
        return fusible(self._weight_fake_quant, 0, None) if fits else None

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(self.module, nn.Linear):
            return functional.linear(x, weight, bias)
        return conv_forward(self.module, x, weight, bias)

    def _fused_product(
        self,
        x: Tensor,
        quantizer: Quantizer,
        bias: Tensor | None,
        gamma: Tensor | None = None,
        std: Tensor | None = None,
    ) -> Tensor:
        module, device = self.module, x.device.type
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
        operands = module.weight, bias, gamma, std, quantizer
        if not isinstance(module, nn.Linear):
            x, convolution = _as_convolution(module, x)
            return quantized_product(x, *operands, convolution, self)
        if x.ndim == 2:
            return quantized_product(x, *operands, MatrixProduct, self)
        y = quantized_product(x.reshape(-1, x.shape[-1]), *operands, MatrixProduct, self)
        return y.view(*x.shape[:-1], -1)


def _as_convolution(module: _Conv, x: Tensor) -> tuple[Tensor, Convolution]:
    """x and the arguments for ATen's convolution, which itself only pads evenly, with zeros."""
    padding = module.padding
    if module.padding_mode != "zeros" or isinstance(padding, str):
        widths = conv_pad_widths(module)
        padding = tuple(widths[::-2])
        if module.padding_mode != "zeros" or widths[::2] != widths[1::2]:
            mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
            x, padding = functional.pad(x, widths, mode), (0,) * len(padding)
    rest = module.dilation, False, module.output_padding, module.groups
    return x, Convolution(module.stride, padding, *rest)


class NormalisedLayer(Layer):
    """A `Layer` with a batch norm, whose scale is folded into the weight before rounding."""

    def forward(self, input: Tensor) -> Tensor:
        module = self.module
        bn = children_of(module)["bn"]
        gamma, std = bn.weight, torch.sqrt(bn.running_var + bn.eps)
        if quantizer := self._weight_quantizer(input):
            x = self._fused_product(input, quantizer, None, gamma, std)
        else:
            vanishes, weight = fold(gamma, std)[1], module.weight
            rounded = self._weight_fake_quant(weight * along(0, gamma / std, weight))
            x = self._product(input, torch.where(along(0, vanishes, weight), weight, rounded), None)

        output = self.output_quantizer
        if not self._can_normalise(bn, x):
            # As in PyTorch, this gives an input with no batch axis one.
            x = x / along(1, fold(gamma, std)[0], module.weight).unsqueeze(0)
            x = x if module.bias is None else x + along(1, module.bias, module.weight)
            return _add_relu_quantize(output, bn(x), relu=self.relu)
        fused = fusible(output, None)
        y = normalised_output(x, gamma, bn.bias, module.bias, std, bn, fused, self)
        return y if fused or output is None else output(y)

    def _can_normalise(self, bn: BatchNormBase, x: Tensor) -> bool:
        """Whether the fused kernel applies: not to a SyncBatchNorm, or a batch that is invalid."""
        return (
            can_quantize(x)
            and stock_type(bn) in _BATCH_NORMS
            and not has_hooks(bn)
            and bn.track_running_stats
            and bn.weight.dtype is torch.float32
            and x.ndim == self.module.weight.ndim
            and (x.numel() > x.shape[1] or not bn.training)
        )
