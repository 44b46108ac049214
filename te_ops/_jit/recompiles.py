"""Says, for the log, why no kernel in memory would do for a call."""

import itertools
from collections.abc import Iterator, Sequence

from te_ops._jit.guards.check import Guards
from te_ops._runtime.artifact import Signature
from te_ops._runtime.target import Target
from te_ops._spec import symbols_of


def failed_guard(guards: Guards) -> str:
    names = (guard.key for guard in guards.failed() if isinstance(guard.key, str))
    name = next(names, None)
    return f"`{name}`, which it reads, has changed" if name else "a value that it reads has changed"


def difference(new: Signature, target: Target, earlier: Sequence[tuple[Signature, Target]]) -> str:
    """From the most similar of the `earlier` kernels, which come latest first."""
    differences = ([*_differences(new, target, *other)] for other in earlier)
    nearest = min(differences, key=len, default=None)
    if nearest is None:
        return "it has no kernel yet"
    if not nearest and symbols_of(new.inputs):
        return "no earlier variant suits these extents"
    # Attributes that are functions may differ and have one name.
    return ", ".join(nearest) or "an attribute differs"


def _differences(new: Signature, target: Target, old: Signature, before: Target) -> Iterator[str]:
    names = max(new.input_names, old.input_names, key=len)
    for name, now, then in itertools.zip_longest(names, new.inputs, old.inputs):
        if now != then:
            yield f"`{name}` was {then}"
    if new.attributes != old.attributes:
        yield f"its attributes were {old.attributes or 'none'}"
    if target != before:
        yield f"the target was {before}"
