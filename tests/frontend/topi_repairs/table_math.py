"""Elementwise functions, reductions, products and transforms."""

import math

import numpy as np
import torch
from torch.nn import functional as F
from tvm import te, tirx

from tests.frontend.topi_repairs.cases import ALL, FINITE, INTEGERS, NUMBERS, case, in_torch

ROW, GRID = (67,), (5, 13)
PAIR = [GRID, GRID[1:]]


def _as_integers(function):
    """TOPI's booleans are one-bit integers: they do not count, and NumPy has no such type."""
    return lambda *xs: function(*(x.astype("uint8") if x.dtype == bool else x for x in xs))


for name in ("floor", "ceil", "trunc", "round", "abs", "negative"):
    case(name, [ROW], (), _as_integers(getattr(np, name)), takes=NUMBERS)
case("identity", [ROW], (), lambda x: x)
case("sign", [ROW], (), lambda x: (x > 0).astype("int8") - (x < 0), takes=NUMBERS)
for name in ("isnan", "isinf", "isfinite"):
    case(name, [ROW], (), getattr(np, name), takes=NUMBERS)
for name in (
    *("exp", "erf", "tanh", "tan", "cos", "cosh", "sin", "sinh", "acos", "acosh", "asin", "asinh"),
    *("atan", "atanh", "log", "log2", "log10", "sqrt", "rsqrt", "sigmoid"),
):
    case(name, [ROW], (), in_torch(getattr(torch, name)), "element")
for name in ("exp", "tanh", "erf"):
    case(
        f"fast_{name}",
        [ROW],
        (),
        in_torch(getattr(torch, name)),
        "element",
        gradient=True,
        widens=True,
    )

for name in ("add", "multiply", "maximum", "minimum"):
    case(name, PAIR, (), getattr(np, name))
case("subtract", PAIR, (), _as_integers(np.subtract), takes=NUMBERS)
for name in ("greater", "less", "equal", "not_equal", "greater_equal", "less_equal"):
    case(name, PAIR, (), getattr(np, name))
for name in ("logical_and", "logical_or", "logical_xor"):
    case(name, PAIR, (), getattr(np, name), widens=True)
case("logical_not", [ROW], (), np.logical_not, widens=True)
for name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    case(name, PAIR, (), getattr(np, name), takes=(*INTEGERS, "bool"))
case("bitwise_not", [ROW], (), np.bitwise_not, takes=INTEGERS)
for name in ("left_shift", "right_shift"):
    case(name, PAIR, (), _as_integers(getattr(np, name)), takes=INTEGERS)


def _divide(a, b):
    """TOPI truncates a quotient of integers."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


case("divide", PAIR, (), _as_integers(_divide), takes=NUMBERS)
case("mod", PAIR, (), _as_integers(np.fmod), takes=NUMBERS)
case("floor_mod", PAIR, (), _as_integers(np.mod), takes=NUMBERS)
# A quotient beyond 2^24 is not known to the unit in float32, so it gets no large values.
case(
    "floor_divide",
    PAIR,
    (),
    _as_integers(np.floor_divide),
    takes=NUMBERS,
    values=("ordinary", "offset", "non-finite"),
)
case(
    "floor_mod by torch",
    PAIR,
    (),
    in_torch(torch.remainder),
    "element",
    values=FINITE[:1],
    integers=np.nan_to_num,
    gradient=True,
)
case("power", PAIR, (), np.power, "element")
case("atan2", PAIR, (), np.arctan2, "element")
case("log_add_exp", PAIR, (), in_torch(torch.logaddexp), "largest", takes=NUMBERS, gradient=True)
case("clip", [ROW], (-1, 2), lambda x: np.clip(x, -1, 2))
case("clip to crossed bounds", [ROW], (1, 0), lambda x: np.clip(x, 1, 0))
case(
    "clip to far bounds",
    [ROW],
    (-math.inf, 1e30),
    lambda x: np.minimum(x, 1e30) if x.dtype.kind == "f" else x,
)
case(
    "clip to fractions",
    [ROW],
    (-0.5, 2.5),
    in_torch(lambda x: x.clamp(-0.5, 2.5)),
    "element",
    takes=ALL,
    widens=True,
    gradient=True,
)
MASK = np.arange(67) % 3 == 0
case("where", [MASK, ROW, ROW], (), np.where)
case("where with an integer", [MASK, ROW], (1,), lambda m, x: np.where(m, x, 1))
case(
    "where with a fraction",
    [MASK, ROW],
    lambda f, m, x: f(m, 0.25, x),
    in_torch(lambda m, x: torch.where(m, 0.25, x)),
    "element",
    takes=ALL,
    gradient=True,
)
case("nn.relu", [ROW], (), lambda x: np.maximum(x, 0))
case(
    "nn.leaky_relu",
    [ROW],
    (0.1,),
    in_torch(lambda x: F.leaky_relu(x, 0.1)),
    "element",
    takes=ALL,
    widens=True,
    gradient=True,
)
case("nn.prelu", PAIR, (1,), lambda x, slope: np.where(x > 0, x, x * slope))
case("nn.softplus", [ROW], (), in_torch(F.softplus), "element", gradient=True)
case("nn.softplus scaled", [ROW], (8.0, 15.0), in_torch(lambda x: F.softplus(x, 8, 15)), "element")
for target in ("float32", "bool"):
    case(f"cast to {target}", [ROW], (target,), lambda x, target=target: x.astype(target))
case(
    "reinterpret",
    [np.arange(-9, 9, dtype="float32")],
    ("int32",),
    lambda x: x.astype("float32").view("int32"),
)
WHOLE = np.arange(-33, 34, dtype="int32") * 1001
case(
    "fixed_point_multiply",
    [WHOLE],
    (2**30 + 12345, -2),
    lambda x: (x.astype("int64") * (2**30 + 12345) + 2**32) >> 33,
)
SHIFTS = np.arange(67, dtype="int32") % 3
case(
    "fixed_point_multiply_per_axis",
    [WHOLE, 2**30 + WHOLE, SHIFTS * 0, SHIFTS],
    (0, 1, [0]),
    lambda x, m, _, s: (x.astype("int64") * m + (1 << (30 + s.astype("int64")))) >> (31 + s),
)

# Reductions and scans


LONG = (2, 3000)
case("sum", [LONG], (1,), lambda x: x.sum(1), "largest", wraps=True)
case("prod", [(13, 3)], (1,), lambda x: x.prod(1), "largest", wraps=True)
case("collapse_sum", [(2, 2, 13)], ((1, 13),), lambda x: x.sum((0, 1))[None], "largest", wraps=True)
case(
    "elemwise_sum",
    [ROW] * 3,
    lambda f, *xs: f(xs),
    lambda a, b, c: a + b + c,
    "largest",
    wraps=True,
)
for name in ("max", "min", "argmax", "argmin"):
    case(name, [GRID], (1,), lambda x, name=name: getattr(np, name)(x, 1), takes=NUMBERS)
for name in ("any", "all"):
    case(name, [(13, 2)], (1,), lambda x, name=name: getattr(np, name)(x, 1), takes=("bool",))
case("cumsum", [LONG], (1,), lambda x: x.cumsum(1), "largest", wraps=True)
case(
    "cumsum exclusive",
    [GRID],
    (-2, None, True),
    lambda x: np.vstack([np.zeros(13), x.cumsum(0)[:-1]]),
    "largest",
    wraps=True,
)
case("cumprod", [(13, 3)], (1,), lambda x: x.cumprod(1), "largest", wraps=True)
case("scanop", [GRID], (te.max, 0, "running_maximum", 1), lambda x: np.maximum.accumulate(x, 1))

# Products

A, B = (5, 33), (33, 4)
PRODUCT = {"error": "largest", "wraps": True, "gradient": True}
case("matmul", [A, B], (), in_torch(torch.matmul), **PRODUCT)
case("tensordot", [A, B], (1,), in_torch(torch.matmul), **PRODUCT)
case(
    "einsum",
    [A, B],
    lambda f, a, b: f("ij,jk->ki", a, b),
    in_torch(lambda a, b: (a @ b).T),
    **PRODUCT,
)
case("nn.matmul", [A, B, (4,)], (), in_torch(lambda a, b, c: a @ b + c), **PRODUCT)
case("nn.dense", [A, B[::-1], (4,)], (), in_torch(F.linear), **PRODUCT)
case("nn.dense_pack", [A, (2, 33, 2)], (), None, takes=())
case("nn.batch_matmul", [(2, *A), (2, *A)], (), in_torch(lambda a, b: a @ b.mT), **PRODUCT)

# Transforms


def _parts(spectrum):
    return spectrum.real, spectrum.imag


case(
    "dft",
    [(2, 200)] * 2,
    (False,),
    lambda a, b: _parts(np.fft.fft(a + 1j * b)),
    "largest",
    values=FINITE,
)
case(
    "dft inverse",
    [GRID] * 2,
    (tirx.const(True),),
    lambda a, b: _parts(np.fft.ifft(a + 1j * b)),
    "largest",
    values=FINITE,
)
for length in (16, 12):

    def _stft(x, window, length=length):
        return torch.view_as_real(
            torch.stft(x, 16, 4, length, window, False, normalized=True, return_complex=True)
        )

    case(
        f"stft with a window of {length}",
        [(2, 40), (length,)],
        lambda f, x, w, length=length: f(x, 16, 4, length, w, True, True, (2, 9, 7, 2)),
        in_torch(_stft),
        "largest",
        values=FINITE,
    )


def _made(name, call, reference, error="none", **options):
    """For a function that takes no tensor, but a dtype."""
    case(name, [(1,)], lambda f, x: call(f, str(x.dtype)), lambda _: reference, error, **options)


_made("hamming_window", lambda f, dtype: f(33, False, 0.54, 0.46, dtype), np.hamming(33), "element")
_made(
    "hamming_window periodic",
    lambda f, dtype: f(32, True, 0.54, 0.46, dtype),
    np.hamming(33)[:-1],
    "element",
)
_made("arange", lambda f, dtype: f(1, 100, 7, dtype), np.arange(1, 100, 7))
_made("arange of tenths", lambda f, dtype: f(0, 3, 0.1, dtype), np.arange(0, 3, 0.1))
_made("full", lambda f, dtype: f((3,), dtype, 1), np.ones(3))
_made("eye", lambda f, dtype: f(3, 4, 1, dtype), np.eye(3, 4, 1))
case("full_like", [ROW], (1,), np.ones_like)
