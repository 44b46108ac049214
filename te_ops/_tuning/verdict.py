"""Decides which configuration a group keeps, if any beats the default."""

import time
from collections.abc import Callable, Mapping

from te_ops._runtime import records
from te_ops._runtime.records import VERDICT
from te_ops._tuning.group import Group
from te_ops._tuning.measure import Comparison, Measurer
from te_ops._tuning.space import Point

# The best few are timed again to pick one, and that one afresh, since being picked is partly luck.
_FINALISTS, _HEAT_ROUNDS, _FINAL_ROUNDS = 3, 5, 15
# A trial with a worse ratio than this is not worth a second look.
_PROMISING = 0.99

#: Whether a point is fit for the other values of the kernel's run-time extents.
_Check = Callable[[Point], bool]


def seconds_needed(measurer: Measurer, *, is_resumed: bool) -> float:
    """The time to reserve for a verdict, and for putting its winner in the cache."""
    entrants = _FINALISTS + 1
    rounds = entrants * _HEAT_ROUNDS + _FINAL_ROUNDS
    # Those from an earlier run have yet to be built and checked.
    preparing = is_resumed * entrants * (measurer.builder.seconds + measurer.load_seconds / 2)
    timing = rounds * measurer.round_seconds + measurer.elsewhere_seconds
    return preparing + timing + measurer.builder.seconds


def bar(ratios: Mapping[Point, float]) -> float:
    """The ratio that a further trial must get under to be a finalist."""
    return sorted([*ratios.values(), *[_PROMISING] * _FINALISTS])[_FINALISTS - 1]


def settle(
    group: Group, ratios: Mapping[Point, float], holds_elsewhere: _Check = lambda _: True
) -> tuple[Point, Comparison | None]:
    """Store the verdict. Returns the winner, with its timing unless it is the default."""
    verdicts = [record for record in group.stored() if record.kind == VERDICT]
    standing = records.verdict(verdicts)
    holder = group.space.point(standing.config) if standing and standing.config else None
    winner, timing = _pick(group, ratios, holder, holds_elsewhere)
    if not standing:
        # That nothing won must not undo a winner that another run finds, or that is imported.
        if ratios:
            group.store(VERDICT, winner, timing, time.time() if timing else 0)
    elif standing.config != group.space.changes(winner):
        # An imported verdict may come from a clock that is ahead.
        group.store(VERDICT, winner, timing, max(time.time(), standing.time + 1))
    elif all(record.kernel != group.kernel for record in verdicts):
        # Direct calls know a tuned shape by the kernels that the verdicts name.
        group.store(VERDICT, winner, timing, standing.time)
    return winner, timing


def _pick(
    group: Group, ratios: Mapping[Point, float], holder: Point | None, holds_elsewhere: _Check
) -> tuple[Point, Comparison | None]:
    space = group.space

    def compare(point: Point, rounds: int) -> Comparison:
        timing = group.measurer.compare(space.tuned(space.default), space.tuned(point), rounds)
        # It would lose as soon as the other cores are free.
        if timing.was_busy and point != holder and space.gives_up_threads(point):
            return Comparison(failure="one thread proves nothing on a busy machine")
        return timing

    faster = sorted(
        (point for point in ratios if ratios[point] < _PROMISING), key=ratios.__getitem__
    )
    entrants = dict.fromkeys(filter(None, [*faster[:_FINALISTS], holder]))
    timings = {point: compare(point, _HEAT_ROUNDS) for point in entrants}
    ahead = sorted((p for p in timings if timings[p].ratio < 1), key=lambda p: timings[p].ratio)
    if best := next((point for point in ahead if point == holder or holds_elsewhere(point)), None):
        timings[best] = compare(best, _FINAL_ROUNDS)
        if timings[best].is_win:
            return best, timings[best]
    # The holder has really won before, perhaps in a kernel where the group weighs more.
    if holder and timings[holder].ratio < 1:
        return holder, timings[holder]
    return space.default, None
