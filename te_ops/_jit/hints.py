"""The extents that a kernel with run-time extents is scheduled for, and the calls that it suits.

A kernel is right for its whole domain, but fast only for extents not too far from its hints.
"""

import functools
import math
from typing import NamedTuple

from te_ops._runtime.artifact import Signature
from te_ops._runtime.domain import Extents
from te_ops._runtime.target import Target
from te_ops._spec import ITEMSIZE, Spec, Specs, symbols_of
from te_ops._symbolic.size import are_constant, evaluate, symbols

# A smaller call takes microseconds with any schedule, so the kernel is made for larger ones.
_TYPICAL_BYTES = 1 << 20
_TYPICAL_EXTENT = 256
_TYPICAL_BATCH = 16
_SMALL_BYTES = 1 << 18
# A CPU kernel has non-temporal stores for the calls that move more, if its hints do.
_LARGE_BYTES = 32 << 20
#: How many times larger or smaller than its hint an extent may be.
_REACH = 16
_LANES = 16
#: After this many variants that fix an extent, a family stops doing so for speed alone.
MOST_SPECIALISED = 3


class Aim(NamedTuple):
    """What a variant is to be fast at."""

    #: Short extents are hinted longer, to make the largest input this large.
    least_bytes: int = _TYPICAL_BYTES
    #: Whether they follow the call that it is compiled for, and not only the specs.
    follows_call: bool = True
    #: Whether a rule may fix an extent, or make a condition, only for speed.
    may_specialise: bool = False

    @staticmethod
    def at_any_size(target: Target) -> "Aim":
        """For named extents. A CPU kernel for large calls scales down by itself, but not up."""
        return Aim(_LARGE_BYTES if target.device == "cpu" else _TYPICAL_BYTES, follows_call=False)


NEAR_THE_CALL = Aim()


def typical(specs: Specs, extents: Extents, aim: Aim = NEAR_THE_CALL) -> dict[str, int]:
    """The hints. They are powers of two, so that similar calls share a cache entry."""
    if not (least := {symbol.name: symbol.least for symbol in symbols_of(specs)}):
        return {}
    if aim.follows_call:
        # Rounding down must not take from a large call what only large hints give.
        near, size = extents, _largest_bytes(specs, extents)
        floor = min(size, _LARGE_BYTES) if size > _LARGE_BYTES // _REACH else 0
    else:
        fastest, floor = _ends(specs)[1], aim.least_bytes
        near = {name: _TYPICAL_EXTENT if name in fastest else _TYPICAL_BATCH for name in least}
    rounded = tuple(
        (name, max(2 ** round(math.log2(max(near[name], 2))), least[name])) for name in least
    )
    hints = _grown(specs, rounded, aim.least_bytes, floor)
    return dict(hints or {name: extents[name] for name in least})


@functools.lru_cache(maxsize=1 << 10)
def _grown(
    specs: Specs, rounded: tuple[tuple[str, int], ...], least_bytes: int, floor: int
) -> Extents | None:
    """Short extents grow to give the largest input `least_bytes`, and the slowest for `floor`."""
    hints = dict(rounded)
    while _largest_bytes(specs, hints) < least_bytes:
        shortest = min(hints, key=hints.__getitem__)
        if hints[shortest] >= _TYPICAL_EXTENT:
            break
        hints[shortest] *= 2
    slowest = _ends(specs)[0]
    while hints[slowest] < floor and 0 < _largest_bytes(specs, hints) < floor:
        hints[slowest] *= 2
    # An axis whose length is a difference of extents may have none at these.
    lengths = (evaluate(n, hints) for spec in specs if spec for n in spec.shape if n != 0)
    return hints if min(lengths, default=1) > 0 else None


def suit(signature: Signature, first: Extents, extents: Extents) -> bool:
    """Whether a variant that was compiled for the `first` call is fast enough at these extents."""
    specs = signature.inputs
    if not _are_near(specs, first, extents):
        return False
    moved = sum(_bytes(spec, extents) for _, spec in signature.arrays())
    if moved <= _LARGE_BYTES:
        return True
    ours, best = (_largest_bytes(specs, typical(specs, call)) for call in (first, extents))
    return ours >= best or moved * ours > _LARGE_BYTES * _largest_bytes(specs, extents)


def suit_at_any_batch(signature: Signature, first: Extents, extents: Extents) -> bool:
    """The same for a layer, whatever its slowest extent, so that a new batch compiles nothing."""
    if len(symbols_of(specs := signature.inputs)) < 2:  # Such as one value for each channel.
        return suit(signature, first, extents)
    batch = {_ends(specs)[0]: _TYPICAL_BATCH}
    return _are_near(specs, {**first, **batch}, {**extents, **batch})


def has_short_rows(specs: Specs, extents: Extents) -> bool:
    """Whether a large call has a run-time fastest axis that fills no vector."""
    is_short = any(extents[name] < _LANES for name in _ends(specs)[1])
    return is_short and _largest_bytes(specs, extents) >= _TYPICAL_BYTES


def _are_near(specs: Specs, first: Extents, extents: Extents) -> bool:
    if _largest_bytes(specs, extents) <= _SMALL_BYTES:
        return True
    hints = typical(specs, first)
    return all(
        hint <= hints[name] * _REACH and hints[name] <= hint * _REACH
        for name, hint in typical(specs, extents).items()
    )


@functools.lru_cache(maxsize=1 << 10)
def _ends(specs: Specs) -> tuple[str, list[str]]:
    """The slowest extent of the input that grows most, and those of its fastest axis."""
    large = dict.fromkeys((symbol.name for symbol in symbols_of(specs)), 1 << 10)
    spec = max(_varying(specs), key=lambda spec: _bytes(spec, large))
    axes = [sorted(s.name for s in symbols(spec.shape[axis])) for axis in spec.order]
    return next(names[0] for names in axes if names), axes[-1]


def _largest_bytes(specs: Specs, extents: Extents) -> int:
    """Of the inputs that vary."""
    return max((_bytes(spec, extents) for spec in _varying(specs)), default=0)


def _varying(specs: Specs) -> list[Spec]:
    return [spec for spec in specs if spec and not are_constant(*spec.shape)]


def _bytes(spec: Spec, extents: Extents) -> int:
    return math.prod([evaluate(n, extents) for n in spec.shape]) * ITEMSIZE[spec.dtype]
