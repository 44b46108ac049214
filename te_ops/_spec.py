"""`Spec`, the shape, dtype and memory order of an array, and the spellings of dtypes."""

import functools
import itertools
import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from te_ops._dtypes import ARITHMETIC, DTYPES, FLOAT8, FROM_ML_DTYPES
from te_ops._errors import BadType, BadValue
from te_ops._libraries import ml_dtypes
from te_ops._spelling import suggestion
from te_ops._symbolic import encoding
from te_ops._symbolic.size import Size, Symbol, hint, is_nonnegative, substitute, symbol, symbols

ITEMSIZE = {name: dtype.itemsize for name, dtype in DTYPES.items()}

_SPELLINGS = {
    **{name: name for name in ITEMSIZE},
    **{f"{name[0]}{8 * ITEMSIZE[name]}": name for name in ARITHMETIC if name[0] != "b"},
    # NumPy's codes count bytes. With a byte order before them, they can be nothing else.
    **{
        f"{order}{name[0]}{size}": name
        for name, size in ITEMSIZE.items()
        for order in ("", "<", ">", "=", "|")
        if name not in FROM_ML_DTYPES
    },
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{name.replace("float8_", short): name for name in FLOAT8 for short in ("", "fp8_", "f8")},
    "e8m0": "float8_e8m0fnu",
    "bf16": "bfloat16",
    "half": "float16",
    "single": "float32",
    "double": "float64",
    "bool_": "bool",
    "short": "int16",
    "long": "int64",
    "longlong": "int64",
    "ulonglong": "uint64",
    "torch.float": "float32",
    "torch.int": "int32",
}
# NumPy means the second of each, and PyTorch or a compiler the first.
_AMBIGUOUS = {
    "float": "float32 or float64",
    "int": "int32 or int64",
    "i8": "int8 or int64",
    "u8": "uint8 or uint64",
    **dict.fromkeys(("float8", "fp8"), " or ".join(FLOAT8)),
}
LIBRARY_PREFIX = re.compile(r"^(np|numpy|jnp|jax\.numpy|ml_dtypes|torch)\.")
_SIZE = re.compile(r"\d{1,100}")

NUMBERS = (bool, int, float)
MAX_RANK = 64  # NumPy's


def is_float(dtype: str) -> bool:
    """Also true of those of TVM's floats and vectors that the table lacks."""
    return DTYPES[dtype].kind == "float" if dtype in DTYPES else "float" in dtype


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    """ml_dtypes takes half a second to import, so that waits until a dtype needs it."""
    return np.dtype(getattr(ml_dtypes, name) if name in FROM_ML_DTYPES else name)


def float_info(dtype: str) -> np.finfo:
    return (ml_dtypes if dtype in FROM_ML_DTYPES else np).finfo(numpy_dtype(dtype))


def dtype_name(dtype: Any) -> str:
    """Our name for a dtype of NumPy, PyTorch, JAX or TVM, or for a spelling such as "fp16"."""
    spelling = getattr(dtype, "__name__", None) or getattr(dtype, "name", None) or dtype
    spelling = str(spelling).strip().lower()
    if spelling not in _SPELLINGS:
        spelling = LIBRARY_PREFIX.sub("", spelling)
    if spelling in _AMBIGUOUS:
        raise BadType(f"the dtype {dtype!r} could be {_AMBIGUOUS[spelling]}: name one of those")
    if spelling not in _SPELLINGS:
        # Another width, such as float128, is a dtype that we lack rather than a slip.
        is_slip = isinstance(dtype, str) and not re.match(r"(u?int|float|complex)\d", spelling)
        advice = suggestion(spelling, ITEMSIZE) if is_slip else ""
        raise BadType(f"expected a dtype among {', '.join(ITEMSIZE)}, got {dtype!r}{advice}")
    return _SPELLINGS[spelling]


def is_number(value: Any) -> bool:
    """A Python number, which has no dtype of its own."""
    return isinstance(value, NUMBERS) and not isinstance(value, np.generic)


def number_dtype(value: bool | int | float, *, beside_float64: bool) -> str:
    """The dtype of a Python number in a direct call. It does not widen the arrays it meets."""
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int32" if -(2**31) <= value < 2**31 else "int64"
    return "float64" if beside_float64 else "float32"


def parse_shape(text: str, name: str = "`shape`") -> tuple[int, ...]:
    """`32x56x56x64`, `32,56,56,64`, or as Python prints one. `()` is a scalar.

    A name stands for a run-time extent: `batch,length,768` or `nx56x56x64`.
    """
    bracketed = text.strip().removeprefix("torch.Size")
    inner = bracketed.strip("()[]").strip()
    if not inner.removesuffix(",") and bracketed in ("()", "[]", "([])"):
        return ()
    parts = [part.strip() for part in inner.removesuffix(",").split(",")]
    words = [word for part in parts for word in _words(part, has_commas="," in inner)]
    has_thousands = re.search(r",0\d\d(?!\d)", inner)  # 1,024 does not mean 1x24.
    if has_thousands or not all(_SIZE.fullmatch(word) or _is_name(word) for word in words):
        raise BadValue(
            f"{name} takes sizes such as 32x56x56x64 or 32,56,56,64, or names and sizes such as "
            f"batch,length,768, got {text!r}"
        )
    return tuple(int(word) if _SIZE.fullmatch(word) else symbol(word) for word in words)


def _words(part: str, *, has_commas: bool) -> list[str]:
    """Splits at each x that means "by". A part in doubt, such as maxlenx4, gives a bad word."""
    if quoted := re.fullmatch(r"'(\w+)'|\"(\w+)\"", part):
        return [quoted[1] or quoted[2]]
    if has_commas and part.isidentifier() and not re.search(r"\d[xX]|[xX]\d", part):
        return [part]
    words = [word.strip() for word in re.split("[xX×]", part)]
    pairs = (pair for pair in itertools.pairwise(words) if all(map(str.isidentifier, pair)))
    return [""] if any(len(first + second) > 2 for first, second in pairs) else words


def _is_name(word: str) -> bool:
    """Not what is more likely a slip: l2 for 12, a dtype, a layout, or None for any size."""
    is_slip = re.fullmatch(r"[lIoO]+\d[\dlIoO]*|(?i:none|nhwc|nchw)", word) or word in ITEMSIZE
    return word.isidentifier() and not is_slip


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """The shape, dtype and memory order of a dense array.

    An extent may be a name, such as "n", which stands for any size. The same name is the same
    extent in every argument of a kernel.

    `order` lists the axes from slowest to fastest; the default is C order. Specs of the same
    memory are equal: an axis of size 1 keeps its own place, and an empty array is in C order.
    """

    shape: tuple[int, ...]
    dtype: str
    order: tuple[int, ...]

    def __init__(
        self, shape: Iterable[int | str] | str, dtype: Any, *, order: Iterable[int] | None = None
    ) -> None:
        shape = parse_shape(shape) if isinstance(shape, str) else _extents(shape)
        dtype, fixed = dtype_name(dtype), [n for n in shape if not isinstance(n, Size)]
        if len(shape) > MAX_RANK or min(fixed, default=0) < 0:
            raise BadValue(f"`shape` must be at most {MAX_RANK} sizes of 0 or more, got {shape}")
        if math.prod(filter(None, fixed)) * ITEMSIZE[dtype] >= 2**63:
            raise BadValue(f"`shape` {shape} is too large to address")
        axes = tuple(range(len(shape)))
        order = axes if order is None else _integers("order", order)
        if tuple(sorted(order)) != axes:
            raise BadValue(f"`order` must list each of the axes {axes} once, got {order}")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "order", axes if 0 in shape else _canonical(shape, order))

    def __repr__(self) -> str:
        order = "" if is_c_order(self) else f", order={self.order}"
        shape = tuple(str(n) if isinstance(n, Size) else n for n in self.shape)
        return f"Spec({shape}, {self.dtype!r}{order})"

    def __str__(self) -> str:
        order = "" if is_c_order(self) else f" in order {self.order}"
        return f"{self.dtype}[{','.join(map(str, self.shape))}]{order}"


#: A kernel's inputs or outputs, with None for those that are absent.
Specs = tuple[Spec | None, ...]


def _extents(shape: Any) -> tuple[int, ...]:
    def extent(n: Any) -> int:
        if isinstance(n, str) and n.isidentifier():
            return symbol(n)
        return n if isinstance(n, Size) else operator.index(n)

    try:
        return tuple(map(extent, shape))
    except TypeError:
        raise BadType(
            f'`shape` must be a sequence of integers, or of names such as "n", got {shape!r}'
        ) from None


def _integers(name: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise BadType(f"`{name}` must be a sequence of integers, got {values!r}") from None


def _canonical(shape: tuple[int, ...], order: tuple[int, ...]) -> tuple[int, ...]:
    moving = (axis for axis in order if shape[axis] != 1)
    return tuple(axis if extent == 1 else next(moving) for axis, extent in enumerate(shape))


def is_fixed(spec: Spec) -> bool:
    """Whether it has no run-time extent."""
    return Size not in map(type, spec.shape)


def symbols_of(specs: Iterable[Spec | None]) -> list[Symbol]:
    """Their run-time extents, in the order in which a kernel takes them."""
    return sorted({s for spec in specs if spec for n in spec.shape for s in symbols(n)})


def with_extents(spec: Spec, values: Mapping[str, int]) -> Spec:
    """The spec with numbers, or other formulas, in place of some run-time extents."""
    if is_fixed(spec):
        return spec
    return Spec([substitute(n, values) for n in spec.shape], spec.dtype, order=spec.order)


def specs_at(specs: Specs, values: Mapping[str, int]) -> Specs:
    return tuple(spec and with_extents(spec, values) for spec in specs)


def encode_spec(spec: Spec | None) -> dict[str, Any] | None:
    """As JSON, in the form that saved kernels hold."""
    if spec is None:
        return None
    return {"shape": [*map(encoding.encode, spec.shape)], "dtype": spec.dtype, "order": spec.order}


def decode_spec(fields: Mapping[str, Any] | None) -> Spec | None:
    if fields is None:
        return None
    return Spec(map(encoding.decode, fields["shape"]), fields["dtype"], order=fields["order"])


def output_order(shape: tuple[int, ...], inputs: Sequence[Spec]) -> tuple[int, ...] | None:
    """An output has the memory order of the first input of its shape, or of the one it pads."""
    alike = [spec for spec in inputs if spec.shape == shape]
    largest = max(inputs, key=lambda spec: hint(math.prod(spec.shape)), default=None)
    if largest and len(largest.shape) == len(shape):
        growth = map(operator.sub, shape, largest.shape)
        alike += [largest] * all(map(is_nonnegative, growth))
    return alike[0].order if alike else None


def is_c_order(spec: Spec) -> bool:
    return spec.order == tuple(range(len(spec.shape)))


def memory_shape(spec: Spec) -> tuple[int, ...]:
    """The shape of the array in C order that has the same memory."""
    return tuple(spec.shape[axis] for axis in spec.order)


def byte_size(spec: Spec) -> int:
    return math.prod(spec.shape) * ITEMSIZE[spec.dtype]


def dense_strides(shape: tuple[int, ...], order: tuple[int, ...]) -> tuple[int, ...]:
    """The step of each axis, in elements, when `order` lists the axes from slowest to fastest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)
