"""The catalogue: batch norm, fake quantisation, batch-norm folding and their gradients."""

from typing import Any

from te_ops import _spelling
from te_ops.ops._basic.diagonal import matrix_diag_part
from te_ops.ops._basic.extrema import maximum, maximum_grad, minimum, minimum_grad
from te_ops.ops._basic.momentum import apply_momentum
from te_ops.ops._basic.reduction_layer import reduction_layer
from te_ops.ops._basic.relu import relu, relu_grad
from te_ops.ops._basic.top_k import top_k, top_k_grad
from te_ops.ops._basic.utilities import fused_is_finite, fused_l2loss_grad, fused_pad
from te_ops.ops._fold.corrections import (
    batch_norm_fold2,
    batch_norm_fold2_grad,
    correction_mul,
    correction_mul_grad,
)
from te_ops.ops._fold.statistics import batch_norm_fold, batch_norm_fold_grad
from te_ops.ops._norm.batch_norm import (
    batch_norm,
    batch_norm_grad,
    fused_batch_norm,
    fused_batch_norm_grad,
)
from te_ops.ops._norm.gradient_stages import bn_grad1, bn_grad2, bn_grad3
from te_ops.ops._norm.pieces import (
    bn_infer_grad,
    bn_training_reduce,
    bn_training_reduce_grad,
    bn_training_update,
    bn_training_update_grad,
)
from te_ops.ops._quantize.abs_max import (
    fake_channel_wise_quantize_dequantize_abs_max,
    fake_channel_wise_quantize_dequantize_abs_max_grad,
    fake_quantize_dequantize_abs_max,
    fake_quantize_dequantize_abs_max_grad,
    fake_quantize_dequantize_moving_average_abs_max,
    fake_quantize_dequantize_moving_average_abs_max_grad,
)
from te_ops.ops._quantize.affine import (
    fake_quantize_affine,
    fake_quantize_affine_grad,
    fake_quantize_learnable,
    fake_quantize_learnable_grad,
)
from te_ops.ops._quantize.floating import fake_quantize_block, fake_quantize_float8
from te_ops.ops._quantize.integer import fake_quantize_int, fake_quantize_int4_weight
from te_ops.ops._quantize.min_max import (
    fake_quant_with_min_max,
    fake_quant_with_min_max_grad,
    fake_quant_with_min_max_per_channel,
    fake_quant_with_min_max_per_channel_grad,
)
from te_ops.ops._quantize.min_max_vars import (
    fake_quant_with_min_max_vars_per_channel,
    fake_quant_with_min_max_vars_per_channel_gradient,
)
from te_ops.ops._quantize.observer import moving_average_observer
from te_ops.ops._resnet.forward import (
    fused_bn_double_follow_relu,
    fused_bn_follow,
    fused_bn_follow_relu,
    fused_bn_follow_relu_avgpool,
)
from te_ops.ops._resnet.gradient_sums import (
    bn_beta_grad,
    bn_gamma_grad,
    fused_bn_update_grad,
    fused_relu_grad,
    fused_relu_grad_bn_double_update_grad,
    fused_relu_grad_bn_update_grad,
)
from te_ops.ops._resnet.input_gradients import (
    fused_bn_reduce_grad,
    fused_relu_grad_bn_double_reduce_grad,
    fused_relu_grad_bn_reduce_grad,
)
from te_ops.ops._resnet.statistics import (
    fused_bn_reduce,
    fused_bn_update,
    fused_mul_div_rsqrt_mul_isfinite_red,
)

__all__ = [
    "apply_momentum",
    "batch_norm",
    "batch_norm_fold",
    "batch_norm_fold2",
    "batch_norm_fold2_grad",
    "batch_norm_fold_grad",
    "batch_norm_grad",
    "bn_beta_grad",
    "bn_gamma_grad",
    "bn_grad1",
    "bn_grad2",
    "bn_grad3",
    "bn_infer_grad",
    "bn_training_reduce",
    "bn_training_reduce_grad",
    "bn_training_update",
    "bn_training_update_grad",
    "correction_mul",
    "correction_mul_grad",
    "fake_channel_wise_quantize_dequantize_abs_max",
    "fake_channel_wise_quantize_dequantize_abs_max_grad",
    "fake_quant_with_min_max",
    "fake_quant_with_min_max_grad",
    "fake_quant_with_min_max_per_channel",
    "fake_quant_with_min_max_per_channel_grad",
    "fake_quant_with_min_max_vars_per_channel",
    "fake_quant_with_min_max_vars_per_channel_gradient",
    "fake_quantize_affine",
    "fake_quantize_affine_grad",
    "fake_quantize_block",
    "fake_quantize_dequantize_abs_max",
    "fake_quantize_dequantize_abs_max_grad",
    "fake_quantize_dequantize_moving_average_abs_max",
    "fake_quantize_dequantize_moving_average_abs_max_grad",
    "fake_quantize_float8",
    "fake_quantize_int",
    "fake_quantize_int4_weight",
    "fake_quantize_learnable",
    "fake_quantize_learnable_grad",
    "fused_batch_norm",
    "fused_batch_norm_grad",
    "fused_bn_double_follow_relu",
    "fused_bn_follow",
    "fused_bn_follow_relu",
    "fused_bn_follow_relu_avgpool",
    "fused_bn_reduce",
    "fused_bn_reduce_grad",
    "fused_bn_update",
    "fused_bn_update_grad",
    "fused_is_finite",
    "fused_l2loss_grad",
    "fused_mul_div_rsqrt_mul_isfinite_red",
    "fused_pad",
    "fused_relu_grad",
    "fused_relu_grad_bn_double_reduce_grad",
    "fused_relu_grad_bn_double_update_grad",
    "fused_relu_grad_bn_reduce_grad",
    "fused_relu_grad_bn_update_grad",
    "matrix_diag_part",
    "maximum",
    "maximum_grad",
    "minimum",
    "minimum_grad",
    "moving_average_observer",
    "reduction_layer",
    "relu",
    "relu_grad",
    "top_k",
    "top_k_grad",
]


def __getattr__(name: str) -> Any:
    """Other spellings, such as `FusedBatchNormGrad`."""
    return globals()[_spelling.member(__name__, name, __all__)]
