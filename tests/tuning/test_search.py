import itertools
import math
from types import SimpleNamespace

from te_ops._pipeline import package
from te_ops._runtime import artifact
from te_ops._runtime.target import HOST
from te_ops._tuning.builder import code_digest
from te_ops._tuning.jobs import Job
from te_ops._tuning.search import Search, point_of
from te_ops._tuning.space import Planner, Space
from tests.tuning.support import X, keys_of, triple


def search_of(*sizes):
    return Search(SimpleNamespace(values={i: range(size) for i, size in enumerate(sizes)}))


def test_the_search_learns():
    """One point in 15,625 is best, so 250 draws at random would find it once in 60 runs."""
    best, search = (3, 0, 4, 1, 0, 2), search_of(*[5] * 6)
    for module in itertools.islice(search.modules(), 250):
        if (point := point_of(module)) == best:
            return
        search.learn(
            point, math.prod(0.9 if p == b else 1 for p, b in zip(point, best, strict=True)) / 0.81
        )
    raise AssertionError("the best point was not proposed")


def test_it_proposes_nothing_twice_and_ends():
    search = search_of(2, 3)
    search.learn((0, 0), 1.0)
    proposed = [point_of(module) for module in search.modules()]
    assert sorted(proposed) == list(itertools.product(range(2), range(3)))[1:]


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
