"""The cost model: Bayesian linear regression of a candidate's log time on its features.

Its prior comes from the trials of the device's other groups, in this run and in earlier ones.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from te_ops._runtime.records import Record
from te_ops.schedules.groups import Changes


class Belief(NamedTuple):
    """A feature's effect on the logarithm of the time."""

    mean: float
    deviation: float


#: Of a value that no group has tried. The defaults are good, so it more likely does harm.
UNTRIED = Belief(0.05, 0.08)
#: Of what several values have in common, such as that they turn blocking on.
COMMON = Belief(0.0, 0.03)
# The standard deviation of a measurement about the model.
_NOISE = 0.04
#: What a failure counts as, and the most that a slow candidate does, in default times. How slow
#: it was would say little about its other changes.
WORST_RATIO = 1.3


class Model:
    def __init__(self, prior: Mapping[str, Belief]) -> None:
        self._columns = {feature: i for i, feature in enumerate(prior)}
        self._mean = np.array([belief.mean for belief in prior.values()])
        self._covariance = np.diag([belief.deviation**2 for belief in prior.values()])

    def learn(self, features: Collection[str], ratio: float) -> None:
        row = self._rows([features])[0]
        spread = self._covariance @ row
        gain = spread / (row @ spread + _NOISE**2)
        self._mean += gain * (math.log(min(ratio, WORST_RATIO)) - row @ self._mean)
        self._covariance -= np.outer(gain, spread)

    def predict(self, candidates: Sequence[Collection[str]]) -> tuple[np.ndarray, np.ndarray]:
        """The mean of each one's log ratio, and its standard deviation."""
        rows = self._rows(candidates)
        return rows @ self._mean, np.sqrt(((rows @ self._covariance) * rows).sum(axis=1))

    def _rows(self, candidates: Sequence[Collection[str]]) -> np.ndarray:
        rows = np.zeros((len(candidates), len(self._columns)))
        for row, features in zip(rows, candidates, strict=True):
            row[[self._columns[feature] for feature in features]] = 1
        return rows


def value_features(changes: Changes) -> list[str]:
    return [f"{name}={value!r}" for name, value in changes.items()]


def experience(groups: Iterable[Sequence[Record]]) -> dict[str, Belief]:
    """What to expect of each value in a new group, from the trials of some others."""
    effects = defaultdict(list)
    for trials in groups:
        timed = [(value_features(t.config), t.ratio) for t in trials if 0 < t.ratio < math.inf]
        prior = {feature: UNTRIED for features, _ in timed for feature in features}
        model = Model(prior)
        for features, ratio in timed:
            model.learn(features, ratio)
        for feature, *found in zip(prior, *model.predict([[f] for f in prior]), strict=True):
            effects[feature].append(Belief(*found))
    return {feature: _pooled([UNTRIED, *found]) for feature, found in effects.items()}


def _pooled(beliefs: Sequence[Belief]) -> Belief:
    """The new group may be like any of them."""
    means, deviations = np.transpose(beliefs)
    return Belief(means.mean(), math.sqrt(means.var() + np.square(deviations).mean()))
