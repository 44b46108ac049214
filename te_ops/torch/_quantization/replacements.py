"""The `Replacement` or `Overlay` for each class in a model from `prepare_qat`."""

from torch import nn
from torch.ao.nn import qat
from torch.ao.nn.intrinsic import qat as fused

from te_ops.torch._core.overlay import Overlay
from te_ops.torch._core.replacement import Replacement
from te_ops.torch._quantization.fake_quantize import FUSIBLE
from te_ops.torch._quantization.layers import Functional, Layer, NormalisedLayer
from te_ops.torch._quantization.learnable import LearnableFakeQuantize

_STOCK_LAYERS = {
    Layer: (
        *(qat.Linear, qat.Conv1d, qat.Conv2d, qat.Conv3d),
        *(fused.LinearReLU, fused.ConvReLU1d, fused.ConvReLU2d, fused.ConvReLU3d),
    ),
    NormalisedLayer: (
        *(fused.LinearBn1d, fused.ConvBn1d, fused.ConvBn2d, fused.ConvBn3d),
        *(fused.ConvBnReLU1d, fused.ConvBnReLU2d, fused.ConvBnReLU3d),
    ),
}


def _overlay(base: type[Layer], stock: type[nn.Module]) -> type[Layer]:
    fields = {"stock": stock, "relu": "ReLU" in stock.__name__, "__module__": __name__}
    # A pickle finds a class by its name in its module.
    made = globals()[stock.__name__] = type(stock.__name__, (base,), fields)
    return made


REPLACEMENTS: tuple[type[Replacement | Overlay], ...] = (
    *FUSIBLE,
    LearnableFakeQuantize,
    Functional,
    *(_overlay(base, stock) for base, stocks in _STOCK_LAYERS.items() for stock in stocks),
)
