import itertools
import math
from dataclasses import dataclass
from types import SimpleNamespace

from te_ops._pipeline import package
from te_ops._runtime import artifact, records
from te_ops._runtime.target import HOST
from te_ops._tuning import model
from te_ops._tuning.builder import code_digest
from te_ops._tuning.jobs import Job
from te_ops._tuning.search import Search
from te_ops._tuning.space import Planner, Space
from te_ops.schedules.step import Step
from tests.tuning.support import X, keys_of, triple


def space_of(*sizes, idle=(), structural=()):
    """A rule that resolves nothing, and reads all its fields but the `idle` ones."""
    options = {f"f{i}": tuple(range(size)) for i, size in enumerate(sizes)}

    def steps(tuned):
        changes = {name: v for name, v in tuned.get("group", {}).items() if name not in idle}
        text = "in cache" if changes.keys() & structural else "plain"
        return [Step((), Rule(changes, text), "group")]

    default = SimpleNamespace(**dict.fromkeys(options, 0))
    planner = SimpleNamespace(
        options=options, default=default, steps=steps, choices=lambda _: {"group": {*options}}
    )
    return Space(planner, "group", {})


@dataclass
class Rule:
    changes: dict
    text: str
    tasks: int = 1

    def describe(self):
        return self.text


def new_points(space, ratio_of, experience=None):
    search, tried = Search(space, experience or {}), {space.default}
    search.learn(space.default, 1.0)
    for point in search.points():
        if point not in tried:
            yield point
            tried.add(point)
            search.learn(point, ratio_of(point))


def test_the_search_learns():
    """One point in 15,625 is best, so 100 draws at random would find it once in 150 runs."""
    best = (3, 0, 4, 1, 0, 2)

    def ratio_of(point):
        return math.prod(0.95 if p == b else 1.03 for p, b in zip(point, best, strict=True) if p)

    assert best in itertools.islice(new_points(space_of(*[5] * 6), ratio_of), 100)


def test_it_tries_each_plan_once_and_ends():
    proposed = new_points(space_of(2, 3, 2, idle={"f2"}), lambda _: 1.0)
    assert sorted(proposed) == list(itertools.product(range(2), range(3), [0]))[1:]


def test_changes_of_structure_come_first():
    proposed = new_points(space_of(5, 5, 3, 5, structural={"f2"}), lambda _: 1.0)
    assert sorted(itertools.islice(proposed, 2)) == [(0, 0, 1, 0), (0, 0, 2, 0)]


def test_what_won_in_other_groups_is_tried_first_and_what_lost_is_not():
    for group in "abc":
        for value, seconds in enumerate([1.2, 0.8, 1.2, 1.2], 1):
            trial = records.Record("trial", group * 24, "cpu", {"f1": value}, 1, "", seconds, 1)
            records.append(trial)
    experience = model.experience(records.latest("cpu", 32))
    proposed = itertools.islice(new_points(space_of(2, 5, 2), lambda _: 1.0, experience), 3)
    assert [point[1] for point in proposed] == [2] * 3
    assert records.latest("another cpu", 32) == []


def test_configurations_with_one_plan_have_one_code():
    traced, (key,) = Job.of_op(triple, [X], None).traced, keys_of(triple, X)
    space = Space(Planner(traced.graph, HOST), key, {})
    by_plan = {}
    for field, values in enumerate(space.values.values()):
        for position in range(len(values)):
            point = (*space.default[:field], position, *space.default[field + 1 :])
            by_plan.setdefault(space.plan_digest(point), set()).add(point)
    repeated = [points for points in by_plan.values() if len(points) > 1]
    assert repeated and len(by_plan) > 1
    for points in repeated:
        built = (package.build(traced, HOST, tuned=space.tuned(point)) for point in points)
        assert len({code_digest(artifact.encode(kernel)) for kernel in built}) == 1
