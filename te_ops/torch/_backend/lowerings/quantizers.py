"""PyTorch's affine fake quantisers.

The value and the mask of its gradient are two nodes, so backward may recompute the mask or save it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from te_ops.ops._quantize.affine_grid import LARGEST_CODE, AffineGrid, Groups
from te_ops.torch._backend.lowerings.checks import within
from te_ops.torch._backend.lowerings.scalar import Scalar, where
from te_ops.torch._backend.lowerings.stages import cast, elementwise, reshape, widen
from te_ops.torch._backend.lowerings.table import Result, aten, decomposes_unless, lowers, primitive

if TYPE_CHECKING:
    from tvm.te import Tensor

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
#: `axis` is None for one scale and zero point. Where `enabled` is 0, nothing is rounded.
_OPERANDS = (
    "Tensor x, Tensor scale, Tensor zero_point, Tensor? enabled, int? axis, int low, int high"
)


def why_not_codes(x: torch.Tensor, low: int, high: int) -> str | None:
    if x.dtype not in _FLOATS:
        return f"it quantises {x.dtype}"
    if not (type(low) is type(high) is int and -LARGEST_CODE <= low < high <= LARGEST_CODE):
        return "its codes are not a fixed range of at most 24 bits"
    return None


def why_not_grid(
    x: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, axis: int | None, dtype: Any
) -> str | None:
    if (scale.dtype, zero_point.dtype) != (torch.float32, dtype):
        return f"its scale is {scale.dtype} and its zero point {zero_point.dtype}"
    if axis is None:
        fits = scale.numel() == zero_point.numel() == 1
    else:
        fits = 0 <= axis < x.ndim and scale.shape == zero_point.shape == (x.shape[axis],)
    return None if fits else "its scale or its zero point does not fit its input"


def _in_pytorch(x: Any, scale: Any, zero_point: Any, enabled: Any, axis: Any, *codes: int) -> Any:
    if enabled is not None and not enabled:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    zero_point = zero_point.int()
    if axis is not None:
        return aten.fake_quantize_per_channel_affine_cachemask(x, scale, zero_point, axis, *codes)
    return aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
        x, scale, zero_point, torch.ones_like(zero_point, dtype=torch.int64), *codes
    )


fake_quantize = primitive(
    f"fake_quantize({_OPERANDS}) -> Tensor", fake=lambda x, *_: torch.empty_like(x)
)(lambda *operands: _in_pytorch(*operands)[0])
mask = primitive(
    f"fake_quantize_mask({_OPERANDS}) -> Tensor",
    fake=lambda x, *_: torch.empty_like(x, dtype=torch.bool),
)(lambda *operands: _in_pytorch(*operands)[1])


def value_and_mask(*operands: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return fake_quantize(*operands), mask(*operands)


def _grid(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None, *codes: int
) -> AffineGrid:
    groups = Groups.of(axis, x=x)
    scale, zero_point = (
        reshape(cast(value, "float32"), ())
        if axis is None
        else groups.spread(cast(value, "float32"))
        for value in (scale, zero_point)
    )
    return AffineGrid(scale, zero_point, *codes)


def _if_enabled(enabled: Tensor | None, result: Tensor, otherwise: Any) -> Tensor:
    if enabled is None:
        return result
    return elementwise(where, cast(reshape(enabled, ()), "bool"), result, otherwise)


@lowers(fake_quantize)
def _lower_value(out: Result, x: Tensor, scale: Any, zero: Any, enabled: Any, *rest: Any) -> Tensor:
    grid = _grid(x, scale, zero, *rest)

    def element(code: Scalar, scale: Scalar, zero_point: Scalar) -> Scalar:
        # Unlike the catalogue's op, PyTorch's gives NaN the first code.
        code = where(code > grid.quant_min, code, grid.quant_min)
        code = where(code < grid.quant_max, code, grid.quant_max)
        return ((code - zero_point) * scale).to(out.dtype)

    rounded = elementwise(element, grid.code(widen(x)), grid.scale, grid.zero_point)
    return _if_enabled(enabled, rounded, x)


@lowers(mask)
def _lower_mask(out: Result, x: Tensor, scale: Any, zero: Any, enabled: Any, *rest: Any) -> Tensor:
    return _if_enabled(enabled, _grid(x, scale, zero, *rest).holds(widen(x)), True)


def _why_not_numbers(x: torch.Tensor, scale: float, zero_point: int, *codes: int) -> str | None:
    if type(zero_point) is not int or not isinstance(scale, float | int):
        return "it takes a number that varies from call to call"
    is_code = codes[0] <= zero_point <= codes[1]
    return why_not_codes(x, *codes) or (None if is_code else "its zero point is not a code")


@decomposes_unless(aten.fake_quantize_per_tensor_affine_cachemask.default, _why_not_numbers)
def _by_numbers(x: torch.Tensor, scale: float, zero_point: int, *codes: int) -> Any:
    grid = (x.new_full((), value, dtype=torch.float32) for value in (scale, zero_point))
    return value_and_mask(x, *grid, None, None, *codes)


@decomposes_unless(
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default,
    lambda x, scale, zero_point, enabled, *codes: (
        why_not_codes(x, *codes) or why_not_grid(x, scale, zero_point, None, torch.int32)
    ),
)
def _by_tensor(x: Any, scale: Any, zero_point: Any, enabled: Any, *codes: int) -> Any:
    return value_and_mask(x, scale, zero_point, enabled, None, *codes)


@decomposes_unless(
    aten.fake_quantize_per_channel_affine_cachemask.default,
    lambda x, scale, zero_point, axis, *codes: (
        why_not_codes(x, *codes) or why_not_grid(x, scale, zero_point, axis, torch.int32)
    ),
)
def _by_channel(x: Any, scale: Any, zero_point: Any, axis: int, *codes: int) -> Any:
    complaint = "`zero_point` must be between `quant_min` and `quant_max`."
    return value_and_mask(x, scale, within(zero_point, *codes, complaint), None, axis, *codes)
