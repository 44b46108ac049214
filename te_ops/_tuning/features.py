"""What the cost model sees of a candidate: the changes that alter its plan, and what they do to it.

About half of a group's single changes alter nothing, as `prefetch=1024` where the rule chooses that
anyway. Planning every candidate that the search considers would take longer than the trials, so
the features come from the plans of the single changes, and of the candidates that were proposed.
"""

from collections.abc import Mapping

from te_ops._tuning.model import COMMON, UNTRIED, Belief, value_features
from te_ops._tuning.space import Point, Space, combined, parts


class Features:
    def __init__(self, space: Space) -> None:
        self._space = space
        usual = space.traits(space.default)
        #: The traits that each single change adds or removes.
        self._traits = {single: space.traits(single) ^ usual for single in space.singles}
        #: Pairs of a point's structural changes, and a change that alters nothing beside them.
        self._idle = {
            (space.default, single) for single in space.singles if space.resolve(single) != single
        }
        self._of_single = {single: self._describe(single) for single in space.singles}

    @property
    def structural(self) -> list[Point]:
        """The single changes that do more than alter a number."""
        return [single for single, traits in self._traits.items() if traits]

    def prior(self, experience: Mapping[str, Belief]) -> dict[str, Belief]:
        prior = {feature: COMMON for found in self._of_single.values() for feature in sorted(found)}
        for single in self._space.singles:
            (value,) = value_features(self._space.changes(single))
            prior[value] = experience.get(value, UNTRIED)
        return prior

    def of(self, point: Point) -> set[str]:
        return set().union(*(self._of_single[single] for single in parts(point)))

    def resolve(self, point: Point) -> Point:
        """The point without the changes that alter nothing in its plan."""
        resolved, structure = self._space.resolve(point), self._structure(point)
        self._idle |= {(structure, single) for single in {*parts(point)} - {*parts(resolved)}}
        return resolved

    def guess(self, point: Point) -> Point:
        """What `resolve` is likely to give, with no planning."""
        structure = self._structure(point)
        return combined(point, [one for one in parts(point) if (structure, one) not in self._idle])

    def _structure(self, point: Point) -> Point:
        return combined(point, [single for single in parts(point) if self._traits[single]])

    def _describe(self, single: Point) -> set[str]:
        changes = self._space.changes(single)
        return {*value_features(changes), *changes, *self._traits[single]}
