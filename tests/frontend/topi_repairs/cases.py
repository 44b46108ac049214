"""What a row of the sweep is, the values that it is given, and what counts as right."""

import operator
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch
from tvm import topi

from te_ops._dtypes import ARITHMETIC
from te_ops._spec import is_float

ALL = ARITHMETIC
FLOATS = tuple(filter(is_float, ALL))
INTEGERS = tuple(dtype for dtype in ALL if "int" in dtype)
NUMBERS = FLOATS + INTEGERS
VALUES = ("ordinary", "large", "tiny", "offset", "non-finite")
FINITE = VALUES[:-1]


@dataclass(frozen=True, eq=False)
class Case:
    #: Its path below `topi`, then perhaps a space and what sets this row apart.
    name: str
    #: A shape stands for values of the dtype under test; an array for itself.
    inputs: list
    #: Takes the function, then the tensors.
    call: Callable
    #: Takes the arrays. Floats come as float64, and so do integers unless the error is "none".
    reference: Callable
    #: What a float32's worth of error is measured against: "none", "element" or the "largest" one.
    error: str = "none"
    #: These must be right. In any other dtype it may also be refused by name.
    takes: tuple = ALL
    values: tuple = VALUES
    #: The reference is PyTorch's, and its gradient is compared too.
    gradient: bool = False
    #: The result has another dtype than TOPI's, which cannot hold it.
    widens: bool = False
    #: Sums of integers wrap in their dtype, and a sum of booleans is `any`.
    wraps: bool = False
    #: How a result is rounded for integers, if not to the nearest.
    integers: Callable | None = None

    @property
    def function(self):
        return self.name.partition(" ")[0]

    def apply(self, *tensors):
        return flat(self.call(operator.attrgetter(self.function)(topi), *tensors))

    def arrays(self, dtype, values):
        rng = np.random.default_rng(zlib.crc32(f"{self.name} {values}".encode()))
        if self.wraps and not is_float(dtype):
            values = "ordinary"  # The reference is exact only below 2^53.
        whole_range = self.error != "largest"
        return [
            _draw(rng, x, dtype, values, whole_range) if isinstance(x, tuple) else x
            for x in self.inputs
        ]

    def expected(self, arrays):
        def given(array, spec):
            is_real = isinstance(spec, tuple) and self.error != "none"
            return array.astype("float64") if is_real or is_float(array.dtype.name) else array

        with np.errstate(all="ignore"):
            results = flat(self.reference(*map(given, arrays, self.inputs)))
        results, dtype = [np.asarray(result) for result in results], arrays[0].dtype
        if is_float(dtype.name) or not (self.integers or self.wraps):
            return results
        results = [(self.integers or np.round)(result).astype("int64") for result in results]
        return results if self.integers else [result.astype(dtype) for result in results]


CASES: list[Case] = []


def case(name, inputs, call, reference, error="none", **options):
    """`call` may be the arguments that follow the tensors."""
    after = call
    if isinstance(after, tuple):

        def call(function, *tensors):
            return function(*tensors, *after)

    if error != "none":
        options.setdefault("takes", FLOATS)
    CASES.append(Case(name, inputs, call, reference, error, **options))


def in_torch(function):
    def reference(*arrays):
        return function(*map(torch.as_tensor, arrays))

    return reference


def flat(result):
    return [result] if hasattr(result, "shape") or np.isscalar(result) else list(result)


def _draw(rng, shape, dtype, values, whole_range):
    """Where terms are multiplied and added, "large" and "tiny" keep a square within float32."""
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if not is_float(dtype):
        info = np.iinfo(dtype)
        low, high = max(info.min, -3), 4
        if values == "large":
            most = info.max if whole_range else min(info.max, 2**40)
            low, high = max(info.min, -most), most
        return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
    info, x = ml_dtypes.finfo(dtype), np.asarray(rng.normal(size=shape))
    most, least = float(info.max), float(info.smallest_subnormal)
    if values == "large":
        spread = (most / 8) ** rng.random(shape) if whole_range else min(most / 8, 1e9)
        x = np.clip(x, -4, 4) * spread
    elif values == "tiny":
        x = x * (least ** rng.random(shape) if whole_range else max(least * 1000, 1e-9))
    elif values == "offset":
        x = x + 100
    elif values == "non-finite":
        special = rng.choice([np.nan, np.inf, -np.inf, -np.inf, 0.0, -0.0], shape)
        x = np.where(rng.random(shape) < (0.4 if whole_range else 0.04), special, x)
    return np.asarray(x).astype(dtype)


def mismatch(actual, expected, error):
    """What is wrong, or None. A 16-bit result is allowed one rounding of a float32's error."""
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, not {expected.shape}"
    name = actual.dtype.name
    with np.errstate(all="ignore"):
        if not is_float(name) and (error == "none" or expected.dtype.kind != "f"):
            right = actual == (expected.astype(name) if error == "none" else expected)
        else:
            right = _is_close(actual, expected.astype("float64"), error)
    if right.all():
        return None
    at = tuple(np.argwhere(~right)[0].tolist())
    return f"{(~right).sum()} of {right.size} differ: at {at}, {actual[at]} is not {expected[at]}"


def _is_close(actual, expected, error):
    name, got = actual.dtype.name, actual.astype("float64")
    size = np.where(np.isfinite(expected), np.abs(expected), 0)
    share = {"none": 0, "element": 2e-6, "largest": 2e-5}[error]
    slack = share * (size.max(initial=0) if error == "largest" else size)
    if not is_float(name):
        limits = (0, 1) if name == "bool" else (np.iinfo(name).min, np.iinfo(name).max)
        return np.abs(got - np.clip(expected, *map(float, limits))) <= 0.5 + slack
    if error != "none":
        inner = np.finfo("float64" if name == "float64" else "float32")
        slack = slack * float(inner.eps) / 2**-23 + float(inner.tiny)
    low, high = ((expected + e).astype(name).astype("float64") for e in (-slack, slack))
    return np.where(np.isnan(expected), np.isnan(got), (low <= got) & (got <= high))
