"""Which configuration is kept, given the timings that a second look yields."""

from types import SimpleNamespace

import pytest

from te_ops import Spec
from te_ops._runtime import records
from te_ops._runtime.target import HOST
from te_ops._tuning import verdict
from te_ops._tuning.group import Group
from te_ops._tuning.jobs import Job
from te_ops._tuning.measure import Comparison
from te_ops._tuning.space import Planner, Space
from tests.tuning.support import X, keys_of, plant, triple

FAST, SLOW, TIED = [0.8] * 15, [1.1] * 15, [0.99] * 15
ERRATIC = [0.8, 1.2, 0.8] * 5


@pytest.fixture
def settle():
    """`settle(trials, again)`: by the names "a" and "b", each one's ratio and later timings."""
    (key,) = keys_of(triple, X)
    space = Space(Planner(Job.of_op(triple, [X], None).traced.graph, HOST), key, {})
    points = {"a": (1, *space.default[1:]), "b": (*space.default[1:], 1), "default": space.default}

    def run(trials, again, holder=None):
        if holder:
            plant(key, space.changes(points[holder]), "device", when=2e9 * 2)

        def compare(baseline, candidate, rounds):
            seconds = next(again[name] for name in again if space.tuned(points[name]) == candidate)
            return (
                Comparison([1.0] * rounds, seconds[:rounds]) if seconds else Comparison(failure="x")
            )

        measurer = SimpleNamespace(compare=compare, pool=SimpleNamespace(device="device"))
        verdict.settle(Group(key, "", space, measurer), {points[n]: r for n, r in trials.items()})
        config = records.verdict(records.read(key, "device")).config
        return next(name for name, point in points.items() if space.changes(point) == config)

    return run


@pytest.mark.parametrize("again", [SLOW, TIED, ERRATIC, None])
def test_a_lucky_trial_is_not_kept(settle, again):
    assert settle({"a": 0.5}, {"a": again}) == "default"


def test_the_second_look_decides(settle):
    assert settle({"a": 0.5, "b": 0.9}, {"a": TIED, "b": FAST}) == "b"


@pytest.mark.parametrize(
    ("holder", "challenger", "kept"),
    [(TIED, ERRATIC, "a"), (TIED, FAST, "b"), (SLOW, SLOW, "default"), (None, SLOW, "default")],
)
def test_an_earlier_winner_stays_until_it_is_beaten(settle, holder, challenger, kept):
    assert settle({"b": 0.5}, {"a": holder, "b": challenger}, holder="a") == kept


@pytest.mark.parametrize("was_busy", [False, True])
def test_one_thread_wins_only_on_a_quiet_machine(was_busy):
    spec = Spec((2048, 512), "float32")
    (key,) = keys_of(triple, spec)
    space = Space(Planner(Job.of_op(triple, [spec], None).traced.graph, HOST), key, {})
    nearby = (space.point({name: v}) for name, values in space.values.items() for v in values)
    serial = next(filter(space.gives_up_threads, nearby))
    timing = Comparison([1.0] * 15, FAST, was_busy=was_busy)
    measurer = SimpleNamespace(compare=lambda *_: timing, pool=SimpleNamespace(device="device"))
    winner, _ = verdict.settle(Group(key, "", space, measurer), {serial: 0.5})
    assert winner == (space.default if was_busy else serial)
