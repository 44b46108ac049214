"""Inputs for the catalogue's ops, from test samples to benchmark workloads."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

#: ResNet-50's activations at batch 32, then two sizes that no vector width divides.
BENCHMARK_SIZES = (
    (32, 112, 112, 64),
    (32, 56, 56, 256),
    (32, 28, 28, 512),
    (32, 14, 14, 1024),
    (32, 7, 7, 2048),
    (16, 57, 57, 24),
    (8, 224, 224, 3),
)
BENCHMARK_DTYPES = ("float32", "float16", "bfloat16")

# Large tensors repeat a block of random values. Its length is prime, so rows do not line up.
_BLOCK = 1_000_003


@dataclass(frozen=True)
class Workload:
    """A size, as (N, H, W, C) in any layout, and attributes that override the usual ones."""

    size: tuple[int, int, int, int]
    layout: str = "NHWC"
    dtype: str = "float32"
    attributes: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def shape(self) -> tuple[int, ...]:
        n, h, w, c = self.size
        return (n, c, h, w) if self.layout == "NCHW" else (n, h, w, c)

    def __str__(self) -> str:
        attributes = (f"{name}={value}" for name, value in self.attributes.items())
        return " ".join(["x".join(map(str, self.size)), self.layout, self.dtype, *attributes])


def workloads(
    sizes: tuple[tuple[int, int, int, int], ...] = BENCHMARK_SIZES,
    layouts: tuple[str, ...] = ("NHWC", "NCHW"),
    dtypes: tuple[str, ...] = BENCHMARK_DTYPES,
    **attributes: Any,
) -> tuple[Workload, ...]:
    return tuple(
        Workload(size, layout, dtype, attributes)
        for size in sizes
        for layout in layouts
        for dtype in dtypes
    )


class Case:
    """The arguments of one call, written as the call is: `Case(x, gamma, epsilon=0.1)`."""

    def __init__(self, *inputs: Any, **attributes: Any) -> None:
        self.inputs = inputs
        self.attributes = attributes


class Draw:
    """Makes the random inputs of a workload, the same ones for the same seed.

    With `blank`, full-size tensors are left unwritten, which takes no time and no real memory.
    """

    def __init__(self, workload: Workload, *, seed: int = 0, blank: bool = False) -> None:
        # This teaches NumPy the name "bfloat16", and is too slow for the top of the file.
        import ml_dtypes  # noqa: F401

        self.layout, self.dtype, self.shape = workload.layout, workload.dtype, workload.shape
        self.batch, self.channels = workload.size[0], workload.size[3]
        self.channel_axis = 1 if workload.layout == "NCHW" else 3
        #: M, the number of elements in a channel.
        self.count = math.prod(workload.size[:3])
        self.compute_dtype = "float64" if workload.dtype == "float64" else "float32"
        self.attributes = workload.attributes
        self.random = np.random.default_rng(seed)
        self._blank = blank

    def tensor(
        self,
        shape: tuple[int, ...] | None = None,
        dtype: str | None = None,
        *,
        mean: float = 0.25,
        deviation: float = 1.0,
        relu: bool = False,
    ) -> np.ndarray:
        """Normal values, by default of the workload's full size and dtype."""
        shape, dtype = self.shape if shape is None else shape, dtype or self.dtype
        if self._blank:
            return np.empty(shape, dtype)
        block = self.random.normal(mean, deviation, min(math.prod(shape), _BLOCK))
        return np.resize((block.clip(0) if relu else block).astype(dtype), shape)

    def integers(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """Values from the whole range of an integer dtype."""
        limits = np.iinfo(dtype)
        return self.random.integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)

    def uniform(self, shape: tuple[int, ...], low: float, high: float) -> np.ndarray:
        """A small tensor in the compute dtype."""
        return self.random.uniform(low, high, shape).astype(self.compute_dtype)

    def vector(self, low: float = 0.5, high: float = 1.5) -> np.ndarray:
        """One value per channel."""
        return self.uniform((self.channels,), low, high)

    def total(self, low: float = 0.2, high: float = 0.3) -> np.ndarray:
        """A sum per channel, of terms whose mean lies in this range."""
        return self.vector(low * self.count, high * self.count)

    def scalar(self, value: float, dtype: str | None = None) -> np.ndarray:
        return np.full(1, value, dtype or self.compute_dtype)
