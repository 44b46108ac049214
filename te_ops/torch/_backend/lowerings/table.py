"""How an op gets into a kernel: by a lowering to TE, or by a decomposition into ops with one."""

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from te_ops._torch_internals.backend import schema_of

aten = torch.ops.aten

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("te_ops", "FRAGMENT")


class Result(NamedTuple):
    """What eager PyTorch returns. A run-time extent is a `Size`."""

    shape: tuple[int, ...]
    dtype: str
    #: "cpu" or "cuda".
    device: str


class Kind(enum.Enum):
    #: Its result shares its first operand's memory. Each region that reads it has its own copy.
    VIEW = enum.auto()
    #: It reads no tensor, and costs nothing to repeat in each region that reads it.
    CONSTANT = enum.auto()
    #: Each element takes a few elements of the operands: arithmetic, pads, joins, gathers.
    POINTWISE = enum.auto()
    #: It takes a pass of its own, and its result is stored: sums, scans, scatters.
    REDUCTION = enum.auto()


class Lowering(NamedTuple):
    #: `(result, *arguments)` to TE. It gets every argument of the schema, defaults included, but
    #: for keywords that only describe the result. What it returns is cast to the result's dtype.
    function: Callable[..., Any]
    kind: Kind
    #: The same call with fake tensors, to the reason for leaving it to PyTorch, if there is one.
    unless: Callable[..., str | None] | None


LOWERINGS: dict[Any, Lowering] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def lowers(
    *ops: Any, kind: Kind = Kind.POINTWISE, unless: Callable[..., str | None] | None = None
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        LOWERINGS.update(dict.fromkeys(_overloads(ops), Lowering(function, kind, unless)))
        return function

    return register


def decomposes(*ops: Any) -> Callable[[_Function], _Function]:
    """Register a function of tensors to be traced in the op's place, unless it is NotImplemented.

    It lets a part of the op be saved or recomputed without the rest.
    """

    def register(function: _Function) -> _Function:
        DECOMPOSITIONS.update(dict.fromkeys(_overloads(ops), function))
        return function

    return register


def decomposes_unless(
    op: Any, why_not: Callable[..., str | None]
) -> Callable[[_Function], _Function]:
    """`decomposes`, but a call for whose arguments there is a reason is left whole, to PyTorch."""

    def unless(out: Any, *args: Any, **kwargs: Any) -> str:
        return why_not(*args, **kwargs) or "it was traced whole"

    def register(function: _Function) -> _Function:
        def traced(*args: Any, **kwargs: Any) -> Any:
            return NotImplemented if why_not(*args, **kwargs) else function(*args, **kwargs)

        decomposes(op)(traced)
        return lowers(op, unless=unless)(function)

    return register


def primitive(
    schema: str, *, fake: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], Any]:
    """Make an op for decompositions to use. The function is its meaning, in PyTorch's ops.

    `fake` gives its results for fake tensors, where the meaning is slow to trace.
    """

    def define(function: Callable[..., Any]) -> Any:
        name = _LIBRARY.define(schema)
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"te_ops::{name}", fake or function, lib=_LIBRARY)
        return getattr(torch.ops.te_ops, name).default

    return define


def _overloads(ops: tuple[Any, ...]) -> Iterator[Any]:
    """A packet such as `aten.add` stands for those of its overloads that return new tensors."""
    for op in ops:
        if not hasattr(op, "overloads"):
            yield op
            continue
        for overload in (getattr(op, name) for name in op.overloads()):
            schema = schema_of(overload)
            if not schema.is_mutable and any("Tensor" in str(r.type) for r in schema.returns):
                yield overload
