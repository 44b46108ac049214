"""Runs an elementwise op in place on many tensors: on a GPU, in a few launches for all of them."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from te_ops._errors import Error, naming
from te_ops._jit.op import Op
from te_ops._runtime import arguments, arrays
from te_ops._runtime.cuda import driver
from te_ops._runtime.cuda.foreach import CHUNK
from te_ops._runtime.cuda.frameworks import Guard, Torch
from te_ops._spec import ITEMSIZE, Spec, Specs, is_number, number_dtype
from te_ops.torch._core.shared_launch import are_disjoint, launcher_for

#: The tensors of one call.
Row = tuple[Tensor, ...]


class _Kind(NamedTuple):
    """What the rows of one launch have in common."""

    device: int
    dtype: str


#: By shape and by whether inference mode is on, which a guard cannot tell.
_kinds: dict[tuple[torch.Size, bool], list[tuple[Guard, _Kind | None]]] = defaultdict(list)


def update_each(op: Op, rows: Sequence[Row], scalars: Sequence[Any], updated: int) -> None:
    """`op(*row, *scalars, out=row[:updated])` for each row, under `no_grad`.

    The op is one of the catalogue's, since its kernel is cached by name.
    """
    groups: dict[_Kind | None, list[Row]] = defaultdict(list)
    for row in rows:
        groups[_kind_of(row) if row[0].is_cuda else None].append(row)
    for kind, group in groups.items():
        if not (kind and _launch(op, kind, group, scalars, updated)):
            for row in group:
                op(*row, *scalars, out=row[:updated])


def _kind_of(row: Row) -> _Kind | None:
    """The row's kind. None unless its tensors share a dense layout and can be taken as flat."""
    known = _kinds[row[0].shape, torch.is_inference_mode_enabled()]
    for guard, kind in known:
        if guard(*row):
            return kind
    framework = Torch()
    guard = framework.guard(row)
    if any(mode() for mode in framework.modes(row, ())) or not guard(*row):
        return None
    try:
        first, *others = read = [arguments.read("tensor", tensor) for tensor in row]
        device = int(arrays.device_of(read).removeprefix("cuda:"))
    except Error:  # The op's own call gives a better message.
        return None
    alike = first.view.size and all(array.spec == first.spec for array in others)
    fits = alike and all(array.direct and not array.value.is_inference() for array in read)
    kind = _Kind(device, first.spec.dtype) if fits else None
    known.append((guard, kind))
    return kind


def _launch(op: Op, kind: _Kind, rows: Sequence[Row], scalars: Sequence[Any], updated: int) -> bool:
    """Updates the rows together, and returns whether it did.

    It declines where only separate calls would give the right result or error.
    """
    framework, written = Torch(), [tensor for row in rows for tensor in row[:updated]]
    if any(mode() for mode in framework.modes(rows[0], ())):
        return False
    addresses = np.array([framework.address(tensor) for row in rows for tensor in row], np.int64)
    sizes = np.array([row[0].numel() for row in rows], np.int64)
    read = [_read_scalar(value, kind) for value in scalars if value is not None]
    if not all(read):
        return False
    in_memory = [framework.address(a.value) if arrays.is_torch(a.value) else 0 for a in read if a]
    extents = np.repeat(sizes * ITEMSIZE[kind.dtype], len(rows[0]))
    if not (are_disjoint(addresses, extents, in_memory) and addresses.all()):
        return False

    found = (array.spec.dtype for array in read if array)
    dtypes = tuple(None if value is None else next(found) for value in scalars)
    values = [address.to_bytes(8, "little") for address in in_memory]
    values += [bytes(8) if arrays.is_torch(a.value) else a.view.tobytes() for a in read if a]
    table = addresses.reshape(len(rows), -1)
    with naming(op.__name__):
        specs = _specs(kind.dtype, len(rows[0]), dtypes)
        launch = launcher_for(op, specs, driver.device(kind.device))
        framework.mark_modified(written)
        launch(framework.stream(kind.device), np.hstack([table, table[:, :updated]]), sizes, values)
    return True


def _read_scalar(value: Any, kind: _Kind) -> arrays.Array | None:
    """The scalar as a direct call reads it, or None if it needs that call's checks."""
    if is_number(value):
        dtype = number_dtype(value, beside_float64=kind.dtype == "float64")
        return arrays.read_number("number", value, dtype)
    if not (arrays.is_scalar(value) or arrays.is_torch(value)):
        return None
    array = arguments.read("tensor", value)
    is_here = arrays.is_scalar(value) or arrays.device_of([array]) == f"cuda:{kind.device}"
    return array if is_here and array.direct and array.spec.shape in ((), (1,)) else None


@functools.cache
def _specs(dtype: str, columns: int, scalars: tuple[str | None, ...]) -> Specs:
    return (*[Spec((CHUNK,), dtype)] * columns, *(Spec((), s) if s else None for s in scalars))
