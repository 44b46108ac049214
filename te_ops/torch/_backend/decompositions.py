"""The ops that are traced as simpler ones, because those have lowerings."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from te_ops._torch_internals import core_decompositions
from te_ops.torch._backend.lowerings import DECOMPOSITIONS, LOWERINGS

aten = torch.ops.aten

#: These stay whole, for PyTorch's libraries.
_PRODUCTS = (aten.baddbmm, aten._scaled_dot_product_flash_attention_for_cpu, aten.mv, aten.addr)


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    stock = {
        op: rule
        for op, rule in core_decompositions().items()
        if op not in LOWERINGS and op.overloadpacket not in _PRODUCTS
    }
    return stock | DECOMPOSITIONS
