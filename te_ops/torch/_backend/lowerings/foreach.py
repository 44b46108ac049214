"""The `_foreach_` ops of optimisers, as an op for each tensor. A parameter's update then fuses."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from te_ops.torch._backend.lowerings.table import aten, decomposes

_NAMESAKES = (
    "abs add ceil clamp_max clamp_min copy cos div erf exp expm1 floor frac lerp log log1p max "
    "mul neg pow reciprocal round rsqrt sigmoid sign sin sqrt sub tanh trunc zero"
)
_RULES: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(aten, name) for name in _NAMESAKES.split()},
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "addcmul": lambda x, a, b, value=1: aten.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: aten.addcdiv(x, a, b, value=value),
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
}


def _for_each(rule: Callable[..., Tensor], *operands: Any, **options: Any) -> list[Tensor]:
    (count,) = {len(x) for x in operands if isinstance(x, list | tuple)}
    columns = (x if isinstance(x, list | tuple) else [x] * count for x in operands)
    return [rule(*row, **options) for row in zip(*columns, strict=True)]


for _name, _rule in _RULES.items():
    decomposes(getattr(aten, f"_foreach_{_name}"))(functools.partial(_for_each, _rule))
# Their factors come in one tensor, whose values only PyTorch's own op may read.
for _op in (aten._foreach_addcmul, aten._foreach_addcdiv):
    decomposes(_op.Tensor)(lambda *operands: NotImplemented)
