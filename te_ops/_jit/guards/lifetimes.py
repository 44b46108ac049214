"""Finds the objects that a trace made and dropped, which need no guards."""

import gc
import sys
import types
from collections import Counter
from typing import Any

import numpy as np

_DEPTH = 7
_NOT_ENTERED = (type, types.ModuleType, types.CodeType, int, float, str, bytes, type(None))


def only_held_by(holder: Any) -> set[int]:
    """The ids of the objects that would be freed with `holder`, cycles included.

    This is the collector's own test, on the objects near `holder`: one with more references than
    these account for is alive, and so is all that it refers to. Stopping short of the whole heap
    can only make garbage look alive.
    """
    objects, edges = _reference_graph(holder)
    inside = Counter(target for targets in edges.values() for target in targets)
    objects[0] = object()  # It shows how many references the counting itself adds.
    counts = {key: sys.getrefcount(objects[key]) for key in objects}
    alive = [key for key in objects if counts[key] - counts[0] > inside[key] and key != id(holder)]
    dead = set(objects)
    while alive:
        if (key := alive.pop()) in dead:
            dead.remove(key)
            alive += edges.get(key, ())
    return dead


def _reference_graph(holder: Any) -> tuple[dict[int, Any], dict[int, list[int]]]:
    objects, edges, level = {id(holder): holder}, {}, [holder]
    for _ in range(_DEPTH):
        found: dict[int, Any] = {}
        for source in level:
            # An array does not tell the collector of the array that it is a view of.
            is_array = type(source) is np.ndarray
            targets = [source.base] if is_array else gc.get_referents(source)
            targets = list(filter(_is_entered, targets))
            edges[id(source)] = list(map(id, targets))
            found.update(zip(edges[id(source)], targets, strict=True))
        level = [value for key, value in found.items() if key not in objects]
        objects |= found
    return objects, edges


def _is_entered(value: Any) -> bool:
    """A module's globals lead to the whole heap."""
    kind = type(value)
    return not (issubclass(kind, _NOT_ENTERED) or (kind is dict and "__spec__" in value))
