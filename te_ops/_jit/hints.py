"""The extents that a kernel with run-time extents is scheduled for, and the calls that it suits.

A kernel is right for its whole domain, but fast only for extents not too far from its hints.
"""

import functools
import math

from te_ops._runtime.domain import Extents
from te_ops._spec import ITEMSIZE, Spec, Specs, symbols_of
from te_ops._symbolic.size import evaluate

# A smaller call takes microseconds with any schedule, so the kernel is made for larger ones.
_TYPICAL_BYTES = 1 << 20
_TYPICAL_EXTENT = 256
_SMALL_BYTES = 1 << 18
#: How many times larger or smaller than its hint an extent may be.
_REACH = 16


def typical(specs: Specs, extents: Extents) -> dict[str, int]:
    """The hints for a call. They are powers of two, so that similar calls share a cache entry."""
    rounded = tuple(
        (symbol.name, max(2 ** round(math.log2(max(extents[symbol.name], 2))), symbol.least))
        for symbol in symbols_of(specs)
    )
    return dict(_grown(specs, rounded) or {name: extents[name] for name, _ in rounded})


@functools.lru_cache(maxsize=1 << 10)
def _grown(specs: Specs, rounded: tuple[tuple[str, int], ...]) -> Extents | None:
    hints = dict(rounded)
    while hints and _largest_bytes(specs, hints) < _TYPICAL_BYTES:
        shortest = min(hints, key=hints.__getitem__)
        if hints[shortest] >= _TYPICAL_EXTENT:
            break
        hints[shortest] *= 2
    # An axis whose length is a difference of extents may have none at these.
    lengths = (evaluate(n, hints) for spec in specs if spec for n in spec.shape if n != 0)
    return hints if min(lengths, default=1) > 0 else None


def suit(hints: Extents, specs: Specs, extents: Extents) -> bool:
    """Whether a kernel of these specs and hints is fast enough at these extents."""
    return _largest_bytes(specs, extents) <= _SMALL_BYTES or all(
        hint <= hints[name] * _REACH and hints[name] <= hint * _REACH
        for name, hint in typical(specs, extents).items()
    )


def _largest_bytes(specs: Specs, extents: Extents) -> int:
    def byte_size(spec: Spec) -> int:
        return math.prod([evaluate(n, extents) for n in spec.shape]) * ITEMSIZE[spec.dtype]

    return max(map(byte_size, filter(None, specs)), default=0)
