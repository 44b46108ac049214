"""The values of its run-time extents at which a kernel is measured."""

from te_ops._runtime.domain import Domain, Extents
from te_ops._spec import byte_size, specs_at, symbols_of
from te_ops._symbolic.size import evaluate

# Of the largest input. With many names, the product of their hints would fit in no memory.
_USUAL_BYTES, _MOST_BYTES = 64 << 20, 256 << 20
#: A winner is also tried on arrays that are smaller, and larger, by this many factors of two.
_DOUBLINGS = 4


def usual(domain: Domain, hints: Extents, example: Extents) -> Extents:
    """Where every candidate is timed: the hints, if the domain and the memory allow."""
    names = [symbol.name for symbol in symbols_of(domain.inputs)]
    extents: Extents = {name: hints[name] for name in names}
    if not _is_inside(domain, extents):
        extents = {name: example[name] for name in names}
    while _bytes(domain, extents) > _USUAL_BYTES and (less := _halved(domain, extents)):
        extents = less
    return extents


def others(domain: Domain, usual: Extents) -> list[Extents]:
    """Much smaller ones and much larger ones, odd where they may be, so that loops have tails."""
    smaller = larger = usual
    for _ in range(_DOUBLINGS):
        smaller = _halved(domain, smaller) or smaller
        larger = _doubled(domain, larger) or larger
    return [odd for some in (smaller, larger) if (odd := _odd(domain, some)) != usual]


def _halved(domain: Domain, extents: Extents) -> Extents | None:
    longest_first = sorted(extents, key=lambda name: -extents[name])
    options = ({**extents, name: extents[name] // 2} for name in longest_first)
    return next((one for one in options if _is_inside(domain, one)), None)


def _doubled(domain: Domain, extents: Extents) -> Extents | None:
    shortest_first = sorted(extents, key=extents.__getitem__)
    options = ({**extents, name: extents[name] * 2} for name in shortest_first)
    fitting = (one for one in options if _bytes(domain, one) <= _MOST_BYTES)
    return next((one for one in fitting if _is_inside(domain, one)), None)


def _odd(domain: Domain, extents: Extents) -> Extents:
    for name in extents:
        if _is_inside(domain, odd := {**extents, name: extents[name] | 1}):
            extents = odd
    return extents


def _is_inside(domain: Domain, extents: Extents) -> bool:
    try:
        return domain.extents(specs_at(domain.inputs, extents)) is not None
    except (ValueError, ZeroDivisionError):  # An axis would have a negative length, or none.
        return False


def _bytes(domain: Domain, extents: Extents) -> int:
    return max((evaluate(byte_size(spec), extents) for spec in domain.inputs if spec), default=0)
