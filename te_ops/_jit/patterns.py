"""Chooses the axes of a call that are to have run-time extents. A pattern is specs with such."""

import itertools
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from te_ops._runtime.domain import Extents
from te_ops._spec import Spec, Specs
from te_ops._symbolic.size import symbol

#: An axis stays fixed for this many sizes, such as those of a batch and of an epoch's last one.
_FIXED_SIZES = 2


class History(NamedTuple):
    """What has been seen of each axis, in calls whose inputs have the same ranks."""

    #: Its first few sizes.
    sizes: tuple[frozenset[int], ...] = ()
    #: The first axis that has had the same size in every call.
    leaders: tuple[int, ...] = ()

    def after(self, specs: Specs) -> "History":
        lengths = _lengths(specs)
        sizes = tuple(
            seen if len(seen) > _FIXED_SIZES else seen | {length}
            for length, seen in zip(lengths, self.sizes or itertools.repeat(frozenset[int]()))  # noqa: B905
        )
        marks = [*zip(lengths, self.leaders or itertools.repeat(0))]  # noqa: B905
        return History(sizes, tuple(map(marks.index, marks)))

    def pattern(self, specs: Specs) -> tuple[Specs, Extents]:
        """Axes that have varied together share an extent."""
        axes = zip(self.leaders, self.sizes, strict=True)
        return _named(
            specs, (leader if len(seen) > _FIXED_SIZES else None for leader, seen in axes)
        )


def every_axis(specs: Specs) -> tuple[Specs, Extents]:
    """Each has its own extent, since one call cannot show which are equal only by chance."""
    is_scalar = [math.prod(spec.shape) == 1 for spec in specs if spec for _ in spec.shape]
    return _named(specs, (None if fixed else axis for axis, fixed in enumerate(is_scalar)))


def _lengths(specs: Specs) -> list[int]:
    return [length for spec in specs if spec for length in spec.shape]


def _named(specs: Specs, labels: Iterable[Hashable]) -> tuple[Specs, Extents]:
    """Give one name to the axes of each label but None. An empty axis stays fixed."""
    names: dict[Hashable, str] = {}
    extents, remaining = {}, iter(labels)

    def extent(length: int) -> int:
        if (label := next(remaining)) is None or length == 0:
            return length
        name = names.setdefault(label, f"n{len(names)}")
        extents[name] = length
        return symbol(name)

    pattern = [
        spec and Spec(map(extent, spec.shape), spec.dtype, order=spec.order) for spec in specs
    ]
    return tuple(pattern), extents
