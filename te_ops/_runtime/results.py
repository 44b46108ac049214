"""Packs a kernel's outputs in the form that its op returns: an array, a tuple or a named tuple."""

import collections
import functools
import keyword
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from te_ops._old_modules import NEW_NAMES
from te_ops._runtime.artifact import Signature

Pack = Callable[[Sequence[Any]], Any]


def packer(signature: Signature, named_tuple: type | None) -> Pack:
    if signature.result == "array":
        return operator.itemgetter(0)
    if signature.result == "tuple":
        return tuple
    kind = named_tuple or find_named_tuple(signature.result, signature.output_names)
    return functools.partial(tuple.__new__, kind)


def find_named_tuple(path: str, fields: tuple[str, ...]) -> type:
    """The op's own result type if it is loaded, or one like it. Imports nothing."""
    module, _, name = path.partition(":")
    module = NEW_NAMES.get(module, module)
    kind: Any = vars(sys.modules[module]).get(name) if sys.modules.get(module) else None
    return kind if getattr(kind, "_fields", None) == fields else _named_tuple(path, fields)


@functools.lru_cache(maxsize=256)
def _named_tuple(path: str, fields: tuple[str, ...]) -> type:
    name = path.partition(":")[2]
    is_name = name.isidentifier() and not keyword.iskeyword(name)
    make: Any = collections.namedtuple
    kind = make(name if is_name else "Result", fields, rename=True)
    # No module has this type, so a worker could not otherwise send a result back.
    kind.__reduce__ = lambda result: (_rebuild, (path, fields, tuple(result)))
    return kind


def _rebuild(path: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return tuple.__new__(find_named_tuple(path, fields), values)
