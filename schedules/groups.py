"""Fused groups: the pieces of a kernel that each take a configuration, and a tuning record.

A group starts at each sweep that fusion has made. Later sweeps over the same data count as part of
it, since its configuration decides whether they take turns with it in cache. Where they do not,
they lead groups of their own. Small steps belong to none.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import LOOKAHEAD, Nest, Stage
from te_ops.schedules.step import Step

#: Some fields of a configuration, and the values that replace their defaults.
Changes = Mapping[str, Any]
#: The changes for each group, by its key.
Tuned = Mapping[str, Changes]
#: The values that each field may take.
Options = Mapping[str, Sequence[Any]]

# A stage with fewer points than this share of the largest is a small step.
_LEAST_SHARE = 1 / 16


@dataclass(frozen=True)
class Setting:
    """How a stage is to be scheduled. `changes` are those that tuning has made to `config`."""

    config: Any
    group: str | None = None
    changes: Changes | None = None

    def mark(self, steps: Iterable[Step]) -> list[Step]:
        return [replace(step, group=self.group, tuned=self.changes or {}) for step in steps]


def settle(
    stages: Sequence[Stage],
    hoist: Callable[[Nest, Any], list[Nest]],
    config: Any,
    options: Options,
    tuned: Tuned | None,
) -> dict[Stage, Setting]:
    """The stages in order, after hoisting, each with its group's setting."""
    groups, settings = keys(stages), dict[Stage, Setting]()
    for stage in stages:
        setting = Setting(config, groups.get(stage))
        changes = (tuned or {}).get(setting.group or "")
        if changes and are_offered(changes, options):
            setting = Setting(replace(config, **changes), setting.group, changes)
        *tables, rest = hoist(stage, setting.config) if isinstance(stage, Nest) else [stage]
        settings |= {**dict.fromkeys(tables, Setting(config)), rest: setting}
    return settings


def are_offered(changes: Changes, options: Options) -> bool:
    """False for a record of a release that had other fields or values. Half of it is no winner."""
    # As text, since True equals 1.
    return all(repr(value) in map(repr, options.get(name, ())) for name, value in changes.items())


def keys(stages: Sequence[Stage]) -> dict[Stage, str]:
    """The key of the group that each sweep leads, given the stages before hoisting."""
    least = _LEAST_SHARE * max((stage.size for stage in stages), default=0)
    return {
        stage: _key([stage, *(s for s in stages[i + 1 : i + LOOKAHEAD] if _share_data(stage, s))])
        for i, stage in enumerate(stages)
        if stage.size >= least
    }


def _share_data(first: Stage, second: Stage) -> bool:
    if not (isinstance(first, Nest) and isinstance(second, Nest) and first.size == second.size):
        return False
    return bool({b for b, _ in first.streams} & {b for b, _ in second.streams})


# Users' records are stored under these keys, so a change to what follows orphans them all. A key
# holds only what speed depends on: no names, no constants' values, and no order of operations.


def _key(stages: Sequence[Stage]) -> str:
    return hashlib.sha256(json.dumps(list(map(_outline, stages))).encode()).hexdigest()[:24]


def _outline(stage: Stage) -> Any:
    if not isinstance(stage, Nest):
        arrays = [(buffer.dtype, buffer.size) for buffer in stage.inputs + stage.outputs]
        return type(stage).__name__, arrays, getattr(stage, "width", 0)
    loops = [(axis.extent, axis in stage.reduced) for axis in stage.axes]
    loads = sorted((load.dtype, _spell(load.index)) for load in stage.loads)
    stores = sorted(
        (buffer.dtype, _spell(write.offset), write.reducer.kind if write.reducer else "")
        for write in stage.writes
        for buffer in write.buffers
    )
    work = Counter((node.op, node.dtype) for node in stage.nodes if node.op != "const")
    return loops, loads, stores, sorted(work.items())


def _spell(index: Index) -> str:
    terms = (
        f"{factor}*i{atom.position}"
        if isinstance(atom, Axis)
        else f"{factor}*({_spell(atom.dividend)})/{atom.divisor}"
        for atom, factor in index.terms
    )
    return "+".join([*sorted(terms), str(index.constant)])
