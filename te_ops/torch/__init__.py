"""te-ops in PyTorch: ops with autograd, and modules made of them."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        'te_ops.torch needs PyTorch, which is not installed: pip install "te-ops[torch]"',
        name="torch",
    )

from te_ops.torch._accelerate import accelerate, restore
from te_ops.torch._bridge.wrapped import wrap
from te_ops.torch._explain import explain
from te_ops.torch._modules.abs_max import (
    FakeQuantAbsMax,
    FakeQuantChannelWiseAbsMax,
    FakeQuantMovingAverageAbsMax,
)
from te_ops.torch._modules.folded_conv import FoldedConv2d
from te_ops.torch._modules.min_max import FakeQuantWithMinMax
from te_ops.torch._modules.momentum import Momentum
from te_ops.torch._norm.sync_batch_norm import SyncBatchNorm, sync_batch_norm, sync_batch_norm_grad
from te_ops.torch._report import report

__all__ = [
    "FakeQuantAbsMax",
    "FakeQuantChannelWiseAbsMax",
    "FakeQuantMovingAverageAbsMax",
    "FakeQuantWithMinMax",
    "FoldedConv2d",
    "Momentum",
    "SyncBatchNorm",
    "accelerate",
    "explain",
    "report",
    "restore",
    "sync_batch_norm",
    "sync_batch_norm_grad",
    "wrap",
]
