"""The ops that are traced as simpler ones, because those have lowerings."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from te_ops._torch_internals.backend import core_decompositions
from te_ops.torch._backend.lowerings import DECOMPOSITIONS, LOWERINGS

aten = torch.ops.aten

#: These run whole in PyTorch, though it has a decomposition for each.
_WHOLE = {
    # Its own kernels are faster.
    *(aten.baddbmm, aten._scaled_dot_product_flash_attention_for_cpu, aten.mv, aten.addr),
    *(aten.dot, aten.vdot, aten.block_diag),
    # The pieces that take the time have no lowering.
    *(aten.mvlgamma, aten.special_log_ndtr, aten.resize_as),
    # The pieces give other strides than the op.
    *(aten.max_unpool2d, aten.max_unpool3d),
    # `sigmoid(x) - 1` loses every digit of a small gradient.
    aten.soft_margin_loss_backward,
}


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    stock = {
        op: rule
        for op, rule in core_decompositions().items()
        if op not in LOWERINGS and op.overloadpacket not in _WHOLE
    }
    return stock | DECOMPOSITIONS
