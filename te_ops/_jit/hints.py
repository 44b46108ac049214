"""The extents that a kernel with run-time extents is scheduled for, and the calls that it suits.

A kernel is right for its whole domain, but fast only for extents not too far from its hints.
"""

import math
from typing import NamedTuple

from te_ops._runtime.artifact import Signature
from te_ops._runtime.domain import Extents
from te_ops._runtime.target import Target
from te_ops._spec import Specs, byte_size, symbols_of
from te_ops._symbolic.size import evaluate, symbols

# A smaller call takes microseconds with any schedule, so the kernel is made for larger ones.
_TYPICAL_BYTES = 1 << 20
_TYPICAL_EXTENT = 256
_TYPICAL_BATCH = 16
_SMALL_BYTES = 1 << 18
# A CPU kernel has non-temporal stores for the calls that move more, if its hints do.
_LARGE_BYTES = 32 << 20
#: How many times larger or smaller than its hint an extent may be.
_REACH = 16


class Aim(NamedTuple):
    """What a variant is to be fast at."""

    #: The hints make the largest input at least this large.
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
    slowest, fastest = _ends(specs)
    usual = {name: _TYPICAL_EXTENT if name in fastest else _TYPICAL_BATCH for name in least}
    near = extents if aim.follows_call else usual
    hints = {name: max(2 ** round(math.log2(max(near[name], 2))), least[name]) for name in least}
    while _largest_bytes(specs, hints) < aim.least_bytes:
        shortest = min(hints, key=hints.__getitem__)
        if hints[shortest] >= _TYPICAL_EXTENT:
            break
        hints[shortest] *= 2
    # Rounding down must not take from a large call what only large hints give.
    size = _largest_bytes(specs, extents) if aim.follows_call else 0
    wanted = max(aim.least_bytes, min(size, _LARGE_BYTES) if size > _LARGE_BYTES // 16 else 0)
    if 0 < (reached := _largest_bytes(specs, hints)) < wanted:
        hints[slowest] <<= math.ceil(math.log2(wanted / reached) / _degree(specs, hints, slowest))
    # An axis whose length is a difference of extents may have none at these.
    lengths = (evaluate(n, hints) for spec in specs if spec for n in spec.shape if n != 0)
    return hints if min(lengths, default=1) > 0 else {name: extents[name] for name in hints}


def suit(signature: Signature, first: Extents, extents: Extents) -> bool:
    """Whether a variant that was compiled for the `first` call is fast enough at these extents."""
    specs = signature.inputs
    if not _are_near(specs, first, extents):
        return False
    moved = sum(evaluate(byte_size(spec), extents) for _, spec in signature.arrays())
    if moved <= _LARGE_BYTES:
        return True
    ours, best = (_largest_bytes(specs, typical(specs, call)) for call in (first, extents))
    return ours >= best or moved * ours > _LARGE_BYTES * _largest_bytes(specs, extents)


def suit_at_any_batch(signature: Signature, first: Extents, extents: Extents) -> bool:
    """The same for a layer, whatever its slowest extent, so that a new batch compiles nothing."""
    if not symbols_of(specs := signature.inputs):
        return True
    batch = {_ends(specs)[0]: _TYPICAL_BATCH}
    return _are_near(specs, {**first, **batch}, {**extents, **batch})


def _are_near(specs: Specs, first: Extents, extents: Extents) -> bool:
    if _largest_bytes(specs, extents) <= _SMALL_BYTES:
        return True
    hints = typical(specs, first)
    return all(
        hint <= hints[name] * _REACH and hints[name] <= hint * _REACH
        for name, hint in typical(specs, extents).items()
    )


def _ends(specs: Specs) -> tuple[str, list[str]]:
    """The slowest extent of the input that grows most, and those of its fastest axis."""
    large = dict.fromkeys((symbol.name for symbol in symbols_of(specs)), 1 << 10)
    varying = [spec for spec in specs if spec and symbols_of([spec])]
    spec = max(varying, key=lambda spec: evaluate(byte_size(spec), large))
    axes = [sorted(s.name for s in symbols(spec.shape[axis])) for axis in spec.order]
    return next(names[0] for names in axes if names), axes[-1]


def _degree(specs: Specs, hints: Extents, name: str) -> int:
    """How many times the largest input doubles when the extent does."""
    doubled = _largest_bytes(specs, {**hints, name: 2 * hints[name]})
    return max(1, round(math.log2(max(doubled, 1) / _largest_bytes(specs, hints))))


def _largest_bytes(specs: Specs, extents: Extents) -> int:
    """Of the inputs that vary."""
    varying = (spec for spec in specs if spec and symbols_of([spec]))
    return max((evaluate(byte_size(spec), extents) for spec in varying), default=0)
