"""The configurations that a fused group can have, and which of them are the same."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from te_ops._codegen import backend_for
from te_ops._ir.graph import Graph
from te_ops._ir.nest import Extern, Nest
from te_ops._runtime.target import Target
from te_ops._symbolic.size import hint
from te_ops.schedules.groups import Changes, Tuned
from te_ops.schedules.step import Step

#: For each field of a Space, the position of its value in `values`. 0 is the default's.
Point = tuple[int, ...]


def parts(point: Point) -> list[Point]:
    """A point for each of its changes, with that change alone."""
    zeros = (0,) * len(point)
    return [(*zeros[:i], value, *zeros[i + 1 :]) for i, value in enumerate(point) if value]


def combined(like: Point, singles: Sequence[Point]) -> Point:
    """Undoes `parts`."""
    return tuple(map(sum, zip((0,) * len(like), *singles, strict=True)))


class _Plan(NamedTuple):
    """What the rules make of a configuration."""

    digest: str
    traits: frozenset[str]
    #: The fields that the group's rules read, and the most tasks of any of its steps.
    choices: set[str]
    tasks: int


class Planner:
    """A target's rules, applied to one graph. Planning costs far less than generating code."""

    def __init__(self, graph: Graph, target: Target) -> None:
        backend = backend_for(target)
        fused = backend.fuse(graph)
        self.default, self.options = backend.default_config, backend.options
        self._choices = backend.tunable_fields
        self.steps = lambda tuned: backend.schedule(graph, fused, tuned)

    def choices(self, steps: Sequence[Step]) -> dict[str, set[str]]:
        """The fields that each group's rules read. A group inside another's step has no rule."""
        found: dict[str, set[str]] = {}
        for step in steps:
            if step.group and (fields := self._choices(step.schedule)):
                found.setdefault(step.group, set()).update(fields)
        return found


class Space:
    """The fields that a group's rules read, while the kernel's other groups stay as they are."""

    def __init__(self, planner: Planner, group: str, others: Tuned) -> None:
        self._planner, self._group, self._others = planner, group, others
        self._plans: dict[str, _Plan] = {}
        offered = {}
        for name, options in planner.options.items():
            default = getattr(planner.default, name)
            offered[name] = [default, *(v for v in options if repr(v) != repr(default))]
        # One change may bring in another rule, which has choices of its own.
        nearby = [{}, *({name: v} for name, values in offered.items() for v in values[1:])]
        read = set().union(*(self._plan(changes).choices for changes in nearby))
        self.values = {name: v for name, v in offered.items() if name in read and len(v) > 1}
        self.default: Point = (0,) * len(self.values)
        #: The points with one change.
        self.singles = [
            (*self.default[:i], position, *self.default[i + 1 :])
            for i, values in enumerate(self.values.values())
            for position in range(1, len(values))
        ]

    def tuned(self, point: Point) -> Tuned:
        """The whole kernel's changes, with the group at this point."""
        return self._with(self.changes(point))

    def changes(self, point: Point) -> dict[str, Any]:
        pairs = zip(self.values.items(), point, strict=True)
        return {name: values[position] for (name, values), position in pairs if position}

    def point(self, changes: Changes) -> Point | None:
        """None for a configuration that this release, or this group, does not have."""
        try:
            found = {n: list(map(repr, self.values[n])).index(repr(v)) for n, v in changes.items()}
        except (KeyError, ValueError):
            return None
        return tuple(found.get(name, 0) for name in self.values)

    def plan_digest(self, point: Point) -> str:
        """Equal for configurations that the rules resolve alike, which then have the same code."""
        return self._plan(self.changes(point)).digest

    def resolve(self, point: Point) -> Point:
        """A point with the same plan, and no change that makes no difference to it."""
        digest = self.plan_digest(point)
        for single in parts(point):
            without = combined(point, [other for other in parts(point) if other != single])
            if self.plan_digest(without) == digest:
                point = without
        return point

    def traits(self, point: Point) -> frozenset[str]:
        """What `explain` says of the plan, numbers apart: "in cache", "non-temporal stores"."""
        return self._plan(self.changes(point)).traits

    def gives_up_threads(self, point: Point) -> bool:
        """Whether the group runs as one task there, and as several by default."""
        return self._plan(self.changes(point)).tasks == 1 < self._plan({}).tasks

    def _with(self, changes: Changes) -> Tuned:
        return {**self._others, self._group: changes} if changes else self._others

    def _plan(self, changes: Changes) -> _Plan:
        if (key := repr(changes)) not in self._plans:
            try:
                steps = self._planner.steps(self._with(changes))
            except Exception:  # Its trial will fail the same way, and say how.
                steps = []
            outline = [_outline(step.schedule) for step in steps] or key
            self._plans[key] = _Plan(
                hashlib.sha256(repr(outline).encode()).hexdigest(),
                _traits(steps),
                self._planner.choices(steps).get(self._group, set()),
                max((hint(s.schedule.tasks) for s in steps if s.group == self._group), default=1),
            )
        return self._plans[key]


def _traits(steps: Sequence[Step]) -> frozenset[str]:
    text = "\n".join(step.schedule.describe() for step in steps if step.group)
    phrases = re.split(r",\s|\n[- ]*", re.sub(r"\d+", "n", text))
    stages = sum(len(step.stages) for step in steps)
    return frozenset([*phrases, f"{stages} stages"])


def _outline(item: Any) -> Any:
    """A rule's fields. The stages in them come from one graph, so their shapes tell them apart."""
    if isinstance(item, Nest):
        return item.axes, sorted(item.reduced), len(item.nodes), len(item.writes)
    if isinstance(item, Extern):
        return item.inputs, item.outputs
    if dataclasses.is_dataclass(item):
        fields = (getattr(item, field.name) for field in dataclasses.fields(item))
        return type(item).__name__, *map(_outline, fields)
    if isinstance(item, Mapping):
        return list(map(_outline, item.items()))
    return list(map(_outline, item)) if isinstance(item, list | tuple) else item
