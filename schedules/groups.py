"""Fused groups: the units of tuning. Each has its own configuration and tuning record.

A group starts at each large stage that fusion leaves. Later passes over the same data belong to it,
since its configuration decides whether they are blocked together with it. If they are not, they
start groups of their own. Small steps belong to no group.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from te_ops._fusion.blocks import share_data
from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import LOOKAHEAD, Nest, Stage
from te_ops._ir.scan import Scan
from te_ops._symbolic.size import Size, evaluate, symbols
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
    """A stage's configuration and group. `changes` are those that tuning made to `config`."""

    config: Any
    group: str | None = None
    changes: Changes | None = None

    def mark(self, steps: Iterable[Step]) -> list[Step]:
        """The steps, labelled with this group and its tuned changes."""
        return [replace(step, group=self.group, tuned=self.changes or {}) for step in steps]


def assign_settings(
    stages: Sequence[Stage],
    hoist: Callable[[Nest, Any], list[Nest]],
    config: Any,
    options: Options,
    tuned: Tuned | None,
    split: Callable[[Nest, Any], list[Nest]] = lambda nest, _: [nest],
) -> dict[Stage, Setting]:
    """Split and hoist each nest, and give the resulting stages in order, each with its setting."""
    groups, settings = keys(stages), dict[Stage, Setting]()
    for stage in stages:
        setting = Setting(config, groups.get(stage))
        changes = (tuned or {}).get(setting.group or "")
        if changes and are_valid_options(changes, options):
            setting = Setting(replace(config, **changes), setting.group, changes)
        if not isinstance(stage, Nest):
            settings[stage] = setting
            continue
        for part in split(stage, setting.config):
            *tables, rest = hoist(part, setting.config)
            settings |= dict.fromkeys([*tables, rest], Setting(config))
            if part.size == stage.size:  # A small nest that only finishes the work is not tuned.
                settings[rest] = setting
    return settings


def are_valid_options(changes: Changes, options: Options) -> bool:
    """Whether every change is among the options.

    A record from another release may have others. It is then ignored whole: the rest was not timed.
    """
    # As text, since True equals 1.
    return all(repr(value) in map(repr, options.get(name, ())) for name, value in changes.items())


def keys(stages: Sequence[Stage]) -> dict[Stage, str]:
    """The key of the group that each large stage starts, given the stages before hoisting."""
    least = _LEAST_SHARE * max((stage.size_hint for stage in stages), default=0)
    return {
        stage: _key([stage, *(s for s in stages[i + 1 : i + LOOKAHEAD] if share_data(stage, s))])
        for i, stage in enumerate(stages)
        if stage.size_hint >= least
    }


# Users' records are stored under these keys, so a change to what follows orphans them all. A key
# holds only what speed depends on: no names, no constants' values, and no order of operations.

_ANY_EXTENT = 1_000_003


def _key(stages: Sequence[Stage]) -> str:
    return hashlib.sha256(
        json.dumps(list(map(_outline, stages)), default=str).encode()
    ).hexdigest()[:24]


def _outline(stage: Stage) -> Any:
    if isinstance(stage, Scan):
        return _outline(stage.nest), stage.axis.position, stage.prefix.attr
    if not isinstance(stage, Nest):
        arrays = [(buffer.dtype, _size(buffer.size)) for buffer in stage.inputs + stage.outputs]
        return type(stage).__name__, arrays, _size(getattr(stage, "width", 0))
    loops = [(_size(axis.extent), axis in stage.reduced) for axis in stage.axes]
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
        f"{_size(factor)}*i{atom.position}"
        if isinstance(atom, Axis)
        else f"{_size(factor)}*({_spell(atom.dividend)})/{_size(atom.divisor)}"
        for atom, factor in index.terms
    )
    return "+".join([*sorted(terms), str(_size(index.constant))])


def _size(size: int) -> int | str:
    """A formula goes by its value where all extents are one large prime, not by how it is spelt."""
    if not isinstance(size, Size):
        return size
    try:
        return f"~{evaluate(size, {symbol.name: _ANY_EXTENT for symbol in symbols(size)})}"
    except ZeroDivisionError:  # It divides by a difference of extents.
        return "~"
