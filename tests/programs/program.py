"""A program as plain data.

Program(
    [
        Input((3, 5), "float16", (1, 0), "wild", 7),  # value 0
        ("max", [0], (1,), True),                     # value 1: topi.max(v0, (1,), True)
        ("subtract", [0, 1]),
    ],
    results=[2],
)
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

import te_ops
from tests.programs.operations import OPERATIONS
from tests.programs.ranges import Range, is_float, limits

#: Sums of small whole numbers are exact in any order, so they show a single term that is lost.
#: "spotted" is whole numbers with a few special values; "wild" is special values and random bits.
FILLS = ("whole", "normal", "spotted", "wild")


@dataclass(frozen=True)
class Formula:
    """An extent or a setting that follows earlier values: `s[2][0]` is value 2's first extent."""

    text: str


def resolved(setting, values):
    if isinstance(setting, Formula):
        return eval(setting.text, {"s": [value.shape for value in values], "prod": math.prod})
    if type(setting) in (tuple, list):
        return type(setting)(resolved(item, values) for item in setting)
    return setting


class Input(NamedTuple):
    shape: tuple
    dtype: str
    #: The axes from slowest to fastest.
    order: tuple | None = None
    fill: str = "whole"
    seed: int = 0

    def array(self):
        order = self.order or range(len(self.shape))
        rng, shape = np.random.default_rng(self.seed), [self.shape[axis] for axis in order]
        stored = _elements(rng, int(np.prod(shape)), np.dtype(self.dtype), self.fill)
        return stored.reshape(shape).transpose(np.argsort(order))


def _elements(rng, count, dtype, fill):
    if dtype == "bool":
        return rng.random(count) < (0.5 if fill in ("whole", "normal") else 0.02)
    if fill == "normal":
        spread = rng.normal(0, 1 if is_float(dtype) else 40, count)
        return (spread if is_float(dtype) else spread.astype("int64")).astype(dtype)
    if fill == "wild":
        elements = rng.integers(256, size=count * dtype.itemsize, dtype="uint8").view(dtype)
    else:
        elements = rng.integers(0 if dtype.kind == "u" else -3, 4, count).astype(dtype)
    special = {"whole": 0, "spotted": min(count // 4 + 1, 5), "wild": count // 2 + 1}[fill]
    if count:
        elements[rng.integers(count, size=special)] = rng.choice(_special_values(dtype), special)
    return elements


def _special_values(dtype):
    if not is_float(dtype):
        low, high = limits(dtype)
        return np.array([low, low + 1, high, high - 1, 0, 1, -1 if low else 2], dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [np.nan, np.inf, 0, 1, 0.5, info.max, info.smallest_normal, info.smallest_subnormal]
    return np.array([sign * float(size) for size in sizes for sign in (1, -1)], dtype)


@dataclass(frozen=True)
class Program:
    #: Each makes a value: an Input, or an operation's name, its operands' numbers and its settings.
    steps: list
    results: list

    def inputs(self):
        return [step.array() for step in self.steps if isinstance(step, Input)]

    def values(self, inputs, apply):
        """All of them, where `apply(name, *operands, *settings)` does an operation."""
        values, inputs = [], iter(inputs)
        for step in self.steps:
            if isinstance(step, Input):
                values.append(next(inputs))
            else:
                name, operands, *settings = step
                arguments = *(values[i] for i in operands), *resolved(settings, values)
                values.append(apply(name, *arguments))
        return values

    def op(self):
        def program(*tensors):
            values = self.values(tensors, lambda name, *rest: OPERATIONS[name].topi(*rest))
            return [values[i] for i in self.results]

        return te_ops.op(program)

    def expected(self):
        values = self.values(map(Range.of, self.inputs()), in_numpy)
        return [values[i] for i in self.results]


def in_numpy(name, *arguments):
    with np.errstate(all="ignore"):
        return OPERATIONS[name].numpy(*arguments)


def assert_within(arrays, expected, story):
    for position, (array, allowed) in enumerate(zip(arrays, expected, strict=True)):
        if (array.dtype, array.shape) != (allowed.dtype, allowed.shape):
            raise AssertionError(
                f"output {position} is {array.dtype}{array.shape}, "
                f"not {allowed.dtype}{allowed.shape}\n{story}"
            )
        with np.errstate(invalid="ignore"):
            wrong = np.argwhere(~allowed.holds(array))
        if len(wrong):
            at = tuple(wrong[0].tolist())
            raise AssertionError(
                f"output {position} is wrong in {len(wrong)} of {array.size} places: at {at} it is "
                f"{array[at]!r}, not from {allowed.low[at]!r} to {allowed.high[at]!r}\n{story}"
            )
