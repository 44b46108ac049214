"""Read shapes, layouts, dtypes and attributes as people type them."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from te_ops._cli.terminal import as_typed
from te_ops._errors import BadValue, Error
from te_ops._runtime.devices import parse_target
from te_ops._runtime.target import HOST
from te_ops._spec import LIBRARY_PREFIX, Spec, dtype_name, parse_shape
from te_ops._symbolic.size import are_constant

LAYOUTS = ("NHWC", "NCHW")
_MOST_ELEMENTS = 2**44
_WORDS = {"true": True, "false": False, "none": None, "inf": float("inf")}
_WORDS |= {"-inf": float("-inf"), "nan": float("nan")}
#: As NumPy prints them: np.float32(0.1), np.int64(3), np.True_.
_NUMPY_SCALAR = re.compile(r"np\.(?:(?:float|u?int)\d+\((?P<number>.+)\)|(?P<flag>True|False)_)")


def shape(text: str, flag: str = "--shape") -> tuple[int, ...]:
    sizes = parse_shape(as_typed(text), flag)
    if math.prod(n for n in sizes if are_constant(n) and n) > _MOST_ELEMENTS:
        raise BadValue(f"{flag} {text} is more elements than any machine holds")
    return sizes


def layout(text: str) -> str:
    if (name := text.strip().upper()) not in LAYOUTS:
        raise BadValue(f"--layout takes {' or '.join(LAYOUTS)}, got {text!r}")
    return name


def dtype(text: str, flag: str = "--dtype") -> str:
    try:
        return dtype_name(text)
    except Error as error:
        raise BadValue(f"{flag}: {error}") from error


def target(text: str) -> Any:
    """The target as `Op.compile` takes it, or None for this machine's CPU."""
    try:
        given = json.loads(text) if text.lstrip().startswith("{") else text
        return None if parse_target(given) == HOST else given
    except json.JSONDecodeError as error:
        raise BadValue(f"--target {text!r} is not valid JSON: {error}") from error
    except Error as error:
        raise BadValue(str(error).replace("`target`", "--target")) from error


def spec(text: str, default_dtype: str) -> Spec:
    """Parse `64x512` or `64x512:float16`."""
    sizes, _, name = text.partition(":")
    if re.search(r"[/\\]|\.[A-Za-z]", sizes.removeprefix("torch.")):
        raise BadValue(f"--input takes a shape or an .npy or .npz file; there is no file {text}")
    return Spec(shape(sizes, "--input"), dtype(name, "--input") if name else default_dtype)


def attributes(texts: Iterable[str]) -> dict[str, Any]:
    """Parse `name=value`, where a value is a Python literal, a dtype or else a string."""
    parsed = {}
    for text in map(as_typed, texts):
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name.isidentifier() and equals and value):
            raise BadValue(f"--attr takes name=value, such as epsilon=1e-3, got {text!r}")
        parsed[name] = _value(name, value)
    return parsed


def _value(name: str, text: str) -> Any:
    if scalar := _NUMPY_SCALAR.fullmatch(text):
        text = scalar["number"] or scalar["flag"]
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if LIBRARY_PREFIX.match(text) or name.endswith("dtype"):
        with contextlib.suppress(Error):
            return dtype_name(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
