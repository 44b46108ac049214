"""Checks an op's results against a reference."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from te_ops._dtypes import DTYPES, FROM_ML_DTYPES
from te_ops._errors import BadValue, Error, naming
from te_ops._frontend.results import flatten, is_sequence
from te_ops._jit.op import Op
from te_ops._spec import float_info, is_float, numpy_dtype

#: Large arrays are compared in pieces that stay in the cache.
_PIECE = 1 << 15


class Mismatch(Error, AssertionError):
    """A check failed."""


def assert_close(
    actual: Any,
    expected: Any,
    *,
    exact: bool = False,
    scale: Any = None,
    tolerance: float | None = None,
) -> None:
    """Raise an AssertionError unless two arrays, or two tuples of arrays, agree.

    An element may be off by `tolerance * max(|expected|, scale)`. The tolerance comes from the
    dtype of `actual`. `scale` is the size of the terms that the result was made from, which for a
    sum is the sum of their absolute values. It is a number, an array that broadcasts to the result
    or a tuple with one of those for each output. Its default is `expected`'s root mean square.

    NaNs and infinities must match, and so must integers and booleans. `exact` asks for the same
    dtype and the same bits, apart from a NaN's.
    """
    if isinstance(expected, list) and not is_sequence(actual):
        expected = np.asarray(expected)
    actuals, expecteds = flatten(actual), flatten(expected)
    if len(actuals) != len(expecteds):
        raise Mismatch(f"expected {len(expecteds)} outputs, got {len(actuals)}")
    scales = scale if isinstance(scale, tuple) else (scale,) * len(actuals)
    if len(scales) != len(actuals):
        raise BadValue(f"`scale` needs one entry for each of {len(actuals)} outputs, got {scale}")
    names = getattr(actual, "_fields", [f"output {i}" for i in range(len(actuals))])
    for name, got, want, size in zip(names, actuals, expecteds, scales, strict=True):
        if problem := _difference(got, want, exact, size, tolerance):
            raise Mismatch(f"{name}: {problem}")


def check_op(
    op: Op,
    reference: Callable[..., Any],
    *inputs: Any,
    attributes: Mapping[str, Any] | None = None,
    exact: bool = False,
    scale: Any = None,
    tolerance: float | None = None,
) -> None:
    """Run an op and a NumPy reference on the same inputs and attributes, and `assert_close`.

    The reference gets floating-point inputs as float64, unless `exact` is set. An op that modifies
    an input fails too.
    """
    attributes = attributes or {}
    before = [map_array(np.copy, value) for value in inputs]
    actual = op(*inputs, **attributes)
    given = [map_array(np.copy if exact else widened, value) for value in before]
    with np.errstate(all="ignore"):
        expected = reference(*given, **attributes)
    with naming(op.__name__):
        for position, (now, then) in enumerate(zip(inputs, before, strict=True)):
            if _difference(now, then, True, None, None):
                raise Mismatch(f"input {position} was modified")
        assert_close(actual, expected, exact=exact, scale=scale, tolerance=tolerance)


def _difference(
    actual: Any, expected: Any, exact: bool, scale: Any, tolerance: float | None
) -> str | None:
    """How two arrays disagree, if they do."""
    if actual is None or expected is None:
        kinds = ["None" if value is None else "an array" for value in (expected, actual)]
        return None if actual is expected else f"expected {kinds[0]}, got {kinds[1]}"
    actual, expected = as_numpy(actual), as_numpy(expected)
    if actual.shape != expected.shape:
        return f"expected shape {expected.shape}, got {actual.shape}"
    dtype = actual.dtype.name
    if exact and dtype != expected.dtype.name:
        return f"expected dtype {expected.dtype.name}, got {dtype}"

    if not is_float(dtype):
        wrong, bound = np.asarray(actual != expected), "differ"
    elif exact:
        wrong, bound = _by_pieces(_other_bits, actual, expected), "differ in their bits"
    else:
        share = DTYPES[dtype].tolerance if tolerance is None else tolerance
        size = root_mean_square(expected) if scale is None else as_numpy(scale)
        wrong = _by_pieces(_too_far(actual.dtype, share), actual, expected, size)
        bound = f"are off by more than {share:g} of their size"
    if not wrong.any():
        return None
    first = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
    return (
        f"{np.count_nonzero(wrong)} of {wrong.size} elements {bound}; "
        f"at {list(first)} expected {expected[first].item()!r}, got {actual[first].item()!r}"
    )


def _other_bits(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    differ = actual.view(np.int64) != expected.view(np.int64)
    return differ & ~(np.isnan(actual) & np.isnan(expected))


def _too_far(dtype: np.dtype, share: float) -> Callable[..., np.ndarray]:
    smallest = float(float_info(str(dtype)).smallest_subnormal)
    known = DTYPES[str(dtype)]

    def test(actual: np.ndarray, expected: np.ndarray, scale: np.ndarray) -> np.ndarray:
        if known.saturates:
            expected = np.clip(expected, -known.largest, known.largest)
        error = np.abs(actual - expected)
        close = error <= share * np.fmax(np.abs(expected), scale) + smallest
        close &= np.isfinite(error)
        if not close.all():
            # Rounding covers infinities, and results too large for the dtype.
            close |= actual == expected.astype(dtype).astype(np.float64)
            close |= np.isnan(actual) & np.isnan(expected)
        return ~close

    return test


def _by_pieces(test: Callable[..., np.ndarray], *arrays: Any) -> np.ndarray:
    """`test(*arrays)` in float64, in chunks, so that there is no large temporary."""
    wrong = np.empty_like(arrays[0], dtype=bool)
    with np.errstate(all="ignore"), _pieces(arrays, wrong) as pieces:
        for *operands, result in pieces:
            result[...] = test(*operands)
    return wrong


def _pieces(arrays: Sequence[Any], *results: np.ndarray) -> Any:
    flags: Any = [["readonly"]] * len(arrays) + [["writeonly"]] * len(results)
    return np.nditer(
        [*arrays, *results],
        ["external_loop", "buffered", "zerosize_ok"],
        flags,
        [np.float64] * len(arrays) + [result.dtype for result in results],
        casting="unsafe",
        buffersize=_PIECE,
    )


def root_mean_square(array: np.ndarray) -> float:
    """The root mean square of the finite elements, computed without overflow."""
    norm, count = 0.0, 0
    for piece in _pieces([array]):
        finite = np.isfinite(piece)
        values = piece if finite.all() else piece[finite]
        if peak := np.abs(values).max(initial=0):
            norm = math.hypot(norm, peak * math.sqrt(np.square(values / peak).mean() * values.size))
        count += values.size
    return norm / math.sqrt(count) if count else 0.0


def as_numpy(value: Any) -> np.ndarray:
    if type(value).__module__.startswith("torch"):
        value = value.detach().cpu()
        if (name := str(value.dtype).removeprefix("torch.")) in FROM_ML_DTYPES:
            bits = getattr(sys.modules["torch"], DTYPES[name].unsigned)
            return value.resolve_neg().view(bits).numpy().view(numpy_dtype(name))
        return value.numpy(force=True)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def map_array(function: Callable[[np.ndarray], np.ndarray], value: Any) -> Any:
    """Apply a function to an input as a NumPy array. Python numbers and None stay as they are."""
    return (
        value if value is None or type(value) in (bool, int, float) else function(as_numpy(value))
    )


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64) if is_float(array.dtype.name) else array.copy()
