"""What `--input` and `--cotangent` give: shapes to fill at random, and arrays from files."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import te_ops
from te_ops._bench import op_cases
from te_ops._bench.op_cases import OpCase
from te_ops._cli import array_files, parsing
from te_ops._cli.terminal import as_typed
from te_ops._errors import BadValue
from te_ops._frontend.definition import Definition
from te_ops._spec import Spec, is_float
from te_ops._spelling import suggestion
from te_ops.ops._core.record import Record
from te_ops.ops._core.samples import Case

_NAMED = re.compile(r"(?P<name>[^\W\d]\w*)\s*=.+", re.DOTALL)
_FILE = re.compile(r"(?P<path>.*\.np[yz])(:(?P<key>.+))?", re.IGNORECASE | re.DOTALL)
#: What numpy.savez calls the arrays that it is given by position.
_UNNAMED = re.compile(r"arr_\d+")


class Given(NamedTuple):
    """One tensor. It has a `name` if it goes by name, and a `path` if it came from a file."""

    name: str | None
    value: np.ndarray | str
    path: Path | None = None


def read(texts: Iterable[str]) -> list[Given]:
    """Parse `[NAME=]SHAPE[:DTYPE]`, `[NAME=]FILE.npy` and `[NAME=]FILE.npz[:KEY]`."""
    return [given for text in texts for given in _read(text)]


def _read(text: str) -> list[Given]:
    named = None if _exists(text) else _NAMED.fullmatch(as_typed(text))
    name, value = (named["name"], text.partition("=")[2].lstrip()) if named else (None, text)
    if file := _FILE.fullmatch(value):
        path, key = Path(os.path.expanduser(file["path"])), file["key"] and as_typed(file["key"])
    elif _exists(value) and not re.fullmatch(r"[\dxX,]+", value):
        path, key = Path(value), None
    else:
        return [Given(name, value)]

    content = array_files.read(path, key)
    if isinstance(content, np.ndarray):
        return [Given(name, content, path)]
    if name and len(content) > 1:
        raise BadValue(f"{path} has {', '.join(content)}: name one, as in {name}={path}:KEY")
    return [
        Given(name or (None if _UNNAMED.fullmatch(key) else key), array, path)
        for key, array in content.items()
    ]


def _exists(text: str) -> bool:
    file = _FILE.fullmatch(text)
    return os.path.exists(file["path"] if file else text)


def arrange(given: Sequence[Given], definition: Definition) -> list[np.ndarray | str | None]:
    """Put tensors in the op's order. Unnamed ones fill, in turn, the places that are left."""
    places: dict[str, np.ndarray | str] = {}
    for name, value, path in given:
        if name and name not in definition.tensors:
            hint = suggestion(name, definition.tensors, "`")
            if name in definition.attributes:
                hint = "; give an attribute with --attr"
            elif path and not hint:
                hint = f"; choose arrays as in --input NAME={path}:KEY"
            raise BadValue(f"no input `{name}` (its inputs: {', '.join(definition.tensors)}){hint}")
        if name in places:
            raise BadValue(f"the input `{name}` is given twice")
        if name:
            places[name] = value
    unnamed = iter([one.value for one in given if not one.name])
    values = [places[n] if n in places else next(unnamed, None) for n in definition.tensors]
    required = zip(definition.tensors[: definition.required], values, strict=False)
    if missing := [f"`{name}`" for name, value in required if value is None]:
        raise BadValue(f"missing {', '.join(missing)}: give --input for each")
    while values and values[-1] is None:
        values.pop()
    return [*values, *unnamed]


def op_case(
    op: te_ops.Op,
    given: Sequence[Given],
    dtype: str,
    attributes: Mapping[str, Any],
    record: Record | None,
) -> OpCase:
    """The op on the given tensors. `dtype` is for the shapes that name none."""
    values = [
        parsing.spec(value, dtype) if isinstance(value, str) else value
        for value in arrange(given, op._definition)
    ]
    random = op_cases.from_specs(op, [v for v in values if isinstance(v, Spec)], attributes, record)

    def make(blank: bool) -> Case:
        drawn = iter(random.make(blank).inputs)
        return Case(*(next(drawn) if isinstance(v, Spec) else v for v in values), **attributes)

    settings = (f"{name}={value}" for name, value in attributes.items())
    label = " ".join([*map(_describe, values), *settings])
    return dataclasses.replace(random, make=make, label=label)


def _describe(value: np.ndarray | Spec | None) -> str:
    return "None" if value is None else f"{op_cases.shape_text(value.shape)}:{value.dtype}"


def with_cotangents(forward: OpCase, given: Sequence[Given]) -> OpCase:
    """The op's vjp, on cotangents from files: one for each floating-point output."""
    signature = forward.compile()._signature
    outputs = zip(signature.output_names, signature.outputs, strict=True)
    slots = {name: spec for name, spec in outputs if spec is None or is_float(spec.dtype)}
    needed = [name for name, spec in slots.items() if spec]
    by_name = {one.name: one.value for one in given if one.name}
    unnamed = (one.value for one in given if not one.name)
    if len(given) != len(needed) or not all(one.path for one in given) or by_name.keys() - needed:
        raise BadValue(f"--cotangent takes a file's array for each of: {', '.join(needed)}")
    found = {name: by_name[name] if name in by_name else next(unnamed, None) for name in needed}
    if missing := [name for name in needed if found[name] is None]:
        raise BadValue(f"--cotangent gives one output twice, and `{missing[0]}` not at all")

    def make(blank: bool) -> Case:
        case = forward.make(blank)
        inputs = forward.op._definition.complete_tensors(case.inputs)
        return Case(*inputs, *map(found.get, slots), **case.attributes)

    return dataclasses.replace(op_cases.gradient_of(forward), make=make)
