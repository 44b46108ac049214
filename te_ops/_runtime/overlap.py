"""Alias analysis for `out=`: an output may be one of the inputs, or else must not overlap any."""

from collections.abc import Sequence

import numpy as np

from te_ops._errors import BadValue
from te_ops._runtime.arrays import Array, address

# Whether two strided views meet is NP-hard. Past this much work, they are taken to.
_MAX_WORK = 10**6


def find_aliases(
    outputs: Sequence[Array | None], inputs: Sequence[Array | None]
) -> set[tuple[int, int]]:
    """The (output, input) positions that are the very same memory. Other overlaps are refused."""
    aliases = set()
    for position, output in enumerate(outputs):
        if output is None:
            continue
        if _overlaps_itself(output.view):
            raise BadValue(f"`{output.name}` overlaps itself, as a broadcast view does")
        for other in outputs[:position]:
            if other and _overlap(output.view, other.view):
                raise BadValue(f"`{output.name}` overlaps `{other.name}`")
        for index, other in enumerate(inputs):
            if not (other and _overlap(output.view, other.view)):
                continue
            if _footprint(output.view) != _footprint(other.view):
                raise BadValue(
                    f"`{output.name}` overlaps the input `{other.name}`; "
                    "it must be that very array, or apart from it"
                )
            aliases.add((position, index))
    return aliases


def _overlap(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _steps(view: np.ndarray) -> list[tuple[int, int]]:
    return [(stride, n) for stride, n in zip(view.strides, view.shape, strict=True) if n > 1]


def _footprint(view: np.ndarray) -> tuple[object, ...]:
    return address(view), view.itemsize, view.shape, _steps(view)


def _overlaps_itself(view: np.ndarray) -> bool:
    """Whether some axis fails to step over all that the faster ones cover."""
    covered = view.itemsize
    for stride, extent in sorted((abs(stride), extent) for stride, extent in _steps(view)):
        if stride < covered:
            return view.size > 0
        covered += stride * (extent - 1)
    return False
