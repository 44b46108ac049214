"""NumPy helpers for the references, which share no code with the ops that they check."""

import math

import numpy as np


def wide(array: np.ndarray) -> np.ndarray:
    return np.asarray(array).astype(np.float64)


def statistic_dtype(x: np.ndarray) -> np.dtype:
    return np.dtype(np.float64 if x.dtype == np.float64 else np.float32)


class Axes:
    """The channel axis of an array, from a layout or given outright."""

    def __init__(self, x: np.ndarray, layout: str | int) -> None:
        axis = layout if isinstance(layout, int) else {"NCHW": 1, "NHWC": -1}[layout.upper()]
        self.channel = axis % x.ndim
        self.others = tuple(a for a in range(x.ndim) if a != self.channel)
        self.count = math.prod(x.shape[a] for a in self.others)

    def spread(self, vector: np.ndarray) -> np.ndarray:
        """The vector in float64, shaped to broadcast along the channel axis."""
        return np.expand_dims(wide(vector), self.others)

    def sum(self, array: np.ndarray) -> np.ndarray:
        """Σ over every axis but the channel, in float64."""
        return wide(array).sum(self.others)
