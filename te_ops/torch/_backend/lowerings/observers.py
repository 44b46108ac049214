"""PyTorch's fused observer and fake quantiser, as a reduction and then pointwise nodes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from te_ops.lang import switch
from te_ops.ops._quantize.affine_grid import Groups, Range
from te_ops.ops._quantize.observer import SMALLEST_FUSED_SCALE, Observer
from te_ops.torch._backend.lowerings.quantizers import (
    value_and_mask,
    why_not_codes,
)
from te_ops.torch._backend.lowerings.stages import cast, reshape
from te_ops.torch._backend.lowerings.table import (
    Kind,
    Result,
    aten,
    decomposes_unless,
    lowers,
    primitive,
)

if TYPE_CHECKING:
    from tvm.te import Tensor

_FUSED = aten._fused_moving_avg_obs_fq_helper_functional.default
_STATE_DTYPES = [torch.float32] * 3 + [torch.int32]


def _fake_observe(x: Any, observes: Any, rounds: Any, *rest: Any) -> tuple[torch.Tensor, ...]:
    return *map(torch.empty_like, rest[:4]), torch.empty_like(rounds, dtype=torch.bool)


@primitive(
    "observe(Tensor x, Tensor observes, Tensor rounds, Tensor low, Tensor high, Tensor scale,"
    " Tensor zero_point, float rate, int quant_min, int quant_max, int? axis, bool symmetric)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=_fake_observe,
)
def observe(x: Any, observes: Any, rounds: Any, *rest: Any) -> tuple[torch.Tensor, ...]:
    """The four new buffers, and a copy of `rounds`, which may change before backward runs."""
    *arguments, axis, symmetric = rest
    _, _, *buffers = _FUSED(x, observes, rounds, *arguments, -(axis is None), axis == 0, symmetric)
    return *buffers, rounds != 0


@lowers(observe, kind=Kind.REDUCTION)
def _lower_observe(
    out: tuple[Result, ...], x: Tensor, observes: Tensor, rounds: Tensor, *rest: Any
) -> list[Tensor]:
    *buffers, rate, quant_min, quant_max, axis, symmetric = rest
    low, high, *held = buffers if axis == 0 else (reshape(value, ()) for value in buffers)
    observer, old = Observer(quant_min, quant_max, rate, True, symmetric, 0), Range(low, high)
    new = switch(observes, observer.follow(old, Groups.of(axis, x=x).range(x)), old)
    scale, zero_point = observer.grid(new, None, SMALLEST_FUSED_SCALE * (out[0].device == "cpu"))
    grid = switch(rounds, (scale, cast(zero_point, "int32")), tuple(held))
    results = zip((*new, *grid, rounds), out, strict=True)
    return [reshape(value, result.shape) for value, result in results]


def _why_not(x: torch.Tensor, observes: Any, rounds: Any, *rest: Any) -> str | None:
    buffers, (rate, quant_min, quant_max, axis, by_channel, *_) = rest[:4], (*rest[4:], False)
    if [x.dtype, *(value.dtype for value in buffers)] != [torch.float32, *_STATE_DTYPES]:
        return "its input or its buffers are not float32"
    if not isinstance(rate, float | int):
        return "it takes a number that varies from call to call"
    if any(flag.numel() != 1 or flag.is_floating_point() for flag in (observes, rounds)):
        return "a flag is not one integer"
    if by_channel:
        fits = axis == 0 and x.ndim > 1 and all(value.shape == x.shape[:1] for value in buffers)
    else:
        fits = all(value.numel() == 1 for value in buffers)
    return why_not_codes(x, quant_min, quant_max) if fits else "its buffers do not fit its input"


@decomposes_unless(_FUSED, _why_not)
def _observe_and_quantize(x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    *state, quant_min, quant_max, _, by_channel, symmetric = (*rest, False, False)[:12]
    codes, axis = (quant_min, quant_max), 0 if by_channel else None
    *buffers, rounds = observe(x, *state, *codes, axis, symmetric)
    return *value_and_mask(x, *buffers[2:], rounds, axis, *codes), *buffers
