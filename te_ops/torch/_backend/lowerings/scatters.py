"""Writes at indices that are data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from te_ops._frontend.values import shape_of
from te_ops.torch._backend.lowerings.positions import Point, integer, load, tabulate
from te_ops.torch._backend.lowerings.scalar import Scalar, where
from te_ops.torch._backend.lowerings.stages import widen
from te_ops.torch._backend.lowerings.table import Kind, Result, aten, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor

#: From a point of the result and one of the terms, to the term and its place on scattered axes.
Term = Callable[[Point, Point], tuple[Scalar, Mapping[int, Scalar]]]


def _reduced(how: str, shape: Sequence[int], counts: Sequence[int], term: Term) -> Tensor:
    """A term whose position is out of range is left out."""
    from te_ops._frontend.scatter import scatter

    def plain(at: Sequence[Any], k: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
        value, positions = term([*map(Scalar, at)], [*map(Scalar, k[: len(counts)])])
        return value.expr, {axis: position.expr for axis, position in positions.items()}

    return scatter(how, shape, counts or [1], plain, "scatter")


def _scales_by_frequency(out: Result, *arguments: Any) -> str | None:
    return "it scales by frequency" if arguments[-1] else None


@lowers(aten.embedding_dense_backward.default, kind=Kind.REDUCTION, unless=_scales_by_frequency)
def _embedding_backward(
    out: Result, dy: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    def row(at: Point) -> Scalar:
        given = integer(load(ids, at))
        return given if padding == -1 else where(given.equals(padding), -1, given)

    dy, places = widen(dy), tabulate(shape_of(ids), row, "rows")
    return _reduced(
        "add", out.shape, shape_of(ids), lambda at, k: (load(dy, [*k, at[1]]), {0: load(places, k)})
    )
