"""Random numbers and dropout.

Each draw is a pure function of a seed from PyTorch's generator. So backward gets the same numbers
whether it saves or recomputes them, and two draws are never taken for one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from te_ops import lang
from te_ops._dtypes import HALVES
from te_ops._frontend import philox
from te_ops.torch._backend.lowerings.checks import within
from te_ops.torch._backend.lowerings.table import (
    Result,
    aten,
    decomposes,
    decomposes_unless,
    lowers,
    primitive,
)
from te_ops.torch._core.tensor_checks import present_value

if TYPE_CHECKING:
    from tvm.te import Tensor


def random_seeds(shape: Sequence[int], device: torch.device) -> torch.Tensor:
    return torch.randint(-(2**63), 2**63 - 1, shape, dtype=torch.int64, device=device)


@primitive(
    "uniform(Tensor seed, SymInt[] shape) -> Tensor",
    fake=lambda seed, shape: seed.new_empty(shape, dtype=torch.float32),
)
def uniform(seed: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The numbers of `lang.random`."""
    blocks = np.arange(math.prod(shape) // philox.WORDS + 1, dtype=np.uint64)
    key, stream = seed.cpu().numpy().astype(np.uint64)[None], np.zeros_like(blocks)
    words = philox.words(key, stream, blocks, np.uint64, np.ndarray.astype)
    high_bits = np.stack(words, -1).ravel()[: math.prod(shape)] >> (32 - philox.PRECISION)
    values = high_bits.astype(np.float32) * 2.0**-philox.PRECISION
    return torch.from_numpy(values).view(shape).to(seed.device)


@lowers(uniform)
def _lower_uniform(out: Result, seed: Tensor, shape: Sequence[int]) -> Tensor:
    return lang.random(seed, out.shape)


def _uniform_like(x: torch.Tensor) -> torch.Tensor:
    """The positions follow x's order in memory, since neighbours share their work."""
    order = sorted(range(x.ndim), key=lambda axis: -present_value(x.stride(axis)))
    numbers = uniform(random_seeds([], x.device), [x.shape[axis] for axis in order])
    is_in_order = order == sorted(order)
    return numbers if is_in_order else numbers.permute([*map(order.index, range(x.ndim))])


def _why_not(x: torch.Tensor, *numbers: Any, generator: Any = None) -> str | None:
    if generator is not None:
        return "it draws from a generator of its own"
    if x.device.type not in ("cpu", "cuda") or x.layout is not torch.strided or x.is_complex():
        return "its tensor is not one that a kernel takes"
    if not all(isinstance(number, float | int) for number in numbers):
        return "it takes a number that varies from call to call"
    return None


def _why_not_fractions(x: torch.Tensor, *bounds: Any, **options: Any) -> str | None:
    if str(x.dtype).removeprefix("torch.") not in ("float32", *HALVES):
        return f"te-ops draws no numbers in {x.dtype}"
    if bounds not in ((), (0,), (0, 1)):
        return "its bounds are not 0 and 1"
    return _why_not(x, **options)


@decomposes_unless(aten.uniform.default, _why_not_fractions)
def _fractions_like(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    if x.dtype is torch.float32:
        return _uniform_like(x)
    steps = 2 / torch.finfo(x.dtype).eps  # Rounding to the nearest would give 1 at times.
    return ((_uniform_like(x) * steps).floor() / steps).to(x.dtype)


def _creates(op: Any, empty: Callable[..., torch.Tensor]) -> None:
    @decomposes(op)
    def fractions(*args: Any, **options: Any) -> Any:
        x = empty(*args, **options)
        return NotImplemented if _why_not_fractions(x) else _fractions_like(x)


_creates(aten.rand.default, torch.empty)
_creates(aten.rand_like.default, torch.empty_like)


def _why_not_trials(x: torch.Tensor, p: Any, **options: Any) -> str | None:
    return _why_not(x, p, **options) or (None if 0 <= p <= 1 else "p is not a probability")


@decomposes_unless(aten.bernoulli.p, _why_not_trials)
def _bernoulli(x: torch.Tensor, p: float, **_: Any) -> torch.Tensor:
    return (_uniform_like(x) < p).to(x.dtype).contiguous()


def _why_not_each(x: torch.Tensor, p: torch.Tensor | None = None, **options: Any) -> str | None:
    return _why_not(x, **options) or _why_not_fractions(x if p is None else p)


def _trials(x: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
    p = within(p.to(x.device), 0, 1, "bernoulli takes probabilities between 0 and 1")
    return (_uniform_like(x) < p.expand_as(x)).to(x.dtype)


decomposes_unless(aten.bernoulli.Tensor, _why_not_each)(lambda x, p, **_: _trials(x, p))
decomposes_unless(aten.bernoulli.default, _why_not_each)(lambda x, **_: _trials(x, x).contiguous())


def _why_not_dropout(x: torch.Tensor, p: Any, train: bool | None) -> str | None:
    if train is False:
        return "it is not training"
    return _why_not_trials(x, p) if x.is_floating_point() else f"it drops from {x.dtype}"


@decomposes_unless(aten.native_dropout.default, _why_not_dropout)
def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    kept, chance = _uniform_like(x) < 1 - p, 1 - p
    if x.is_cuda:  # PyTorch's kernels differ in what they round.
        chance = chance if x.dtype is torch.float64 else float(np.float32(chance))
        return _scale_kept(x, kept, chance and 1 / chance), kept
    return _scale_kept(x, kept, x.new_full((), chance and 1 / chance)), kept


@decomposes(aten.native_dropout_backward.default)
def _scale_kept(x: torch.Tensor, kept: torch.Tensor, scale: Any) -> torch.Tensor:
    return x * kept * scale
