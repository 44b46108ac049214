"""The formulas of batch norm in NumPy's float64, for the references of its ops and their pieces."""

from __future__ import annotations

from typing import Any

import numpy as np

from te_ops.ops._core.reference import Axes, statistic_dtype, wide
from te_ops.ops._core.samples import Draw, workloads

#: The usual benchmark, and two NCHW shapes with few channels and a large batch.
WORKLOADS = workloads() + workloads(((128, 32, 32, 64), (128, 32, 64, 64)), ("NCHW",))


def draw_moments(draw: Draw) -> tuple[np.ndarray, np.ndarray]:
    return draw.vector(-0.5, 0.5), draw.vector(0.5, 1.5)


def as_statistics(x: np.ndarray, *vectors: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(vector.astype(statistic_dtype(x)) for vector in vectors)


def moments(axes: Axes, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = axes.sum(x) / axes.count
    return mean, axes.sum((wide(x) - axes.spread(mean)) ** 2) / axes.count


def updated(axes: Axes, running: Any, batch: Any, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """The new running mean and variance. `running` and `batch` are (mean, variance) pairs."""
    unbias = axes.count / (axes.count - 1) if axes.count > 1 else 1
    return (
        (1 - rate) * wide(running[0]) + rate * batch[0],
        (1 - rate) * wide(running[1]) + rate * batch[1] * unbias,
    )


def inverse_deviation(variance: np.ndarray, epsilon: float) -> np.ndarray:
    return 1 / np.sqrt(wide(variance) + epsilon)


def standardised(
    axes: Axes, x: np.ndarray, mean: np.ndarray, variance: np.ndarray, epsilon: float
) -> np.ndarray:
    """(x − μ)·r"""
    return (wide(x) - axes.spread(mean)) * axes.spread(inverse_deviation(variance, epsilon))


def affine(axes: Axes, x_hat: np.ndarray, gamma: np.ndarray, beta: np.ndarray) -> np.ndarray:
    return x_hat * axes.spread(gamma) + axes.spread(beta)


def through_statistics(
    axes: Axes, dy: np.ndarray, x_hat: np.ndarray, dgamma: np.ndarray, dbeta: np.ndarray
) -> np.ndarray:
    """dy − dbeta/M − (x − μ)·r·dgamma/M"""
    return wide(dy) - axes.spread(dbeta) / axes.count - x_hat * axes.spread(dgamma) / axes.count


def scaled(
    axes: Axes, g: np.ndarray, gamma: np.ndarray, variance: np.ndarray, epsilon: float
) -> np.ndarray:
    """g·gamma·r"""
    return wide(g) * axes.spread(gamma) * axes.spread(inverse_deviation(variance, epsilon))
