"""Choose the cases of a run: an even sample, shapes drawn at random, or an earlier run's."""

import dataclasses
import itertools
import math
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

from te_ops._bench.figures import Result
from te_ops._bench.op_cases import OpCase, from_workload, size_of
from te_ops._errors import BadValue
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload

#: The least and the most of a random N, H, W and C, and of their product.
_EXTENTS = ((1, 128), (4, 256), (4, 256), (3, 2048))
_ELEMENTS = (1_000_000, 32_000_000)


def balanced_sample(groups: Sequence[Sequence[OpCase]], count: int) -> list[OpCase]:
    """Up to `count` cases of each op, covering its sizes, layouts and dtypes evenly.

    An op's cases do not depend on the other ops, and a smaller sample is the start of a larger
    one. Each op is visited once before any is visited twice.
    """
    visits = itertools.zip_longest(*(_spread(group, count) for group in groups))
    return [case for visit in visits for case in visit if case]


def _spread(group: Sequence[OpCase], count: int) -> list[OpCase]:
    # Each op breaks ties in its own way, so that the ops between them cover everything.
    remaining = sorted(group, key=lambda case: random.Random(case.name + case.label).random())
    used: Counter[Any] = Counter()
    chosen: list[OpCase] = []
    while remaining and len(chosen) < count:
        chosen.append(min(remaining, key=lambda case: [used[trait] for trait in _traits(case)]))
        remaining.remove(chosen[-1])
        used.update(_traits(chosen[-1]))
    return chosen


def _traits(op_case: OpCase) -> tuple[Any, ...]:
    """What a sample should spread over, the most important first."""
    if not (w := op_case.workload):
        return ()
    return (w.layout, w.dtype), w.dtype, w.layout, w.size, str(w.attributes), (w.size, w.dtype)


def on_random_shapes(groups: Sequence[Sequence[OpCase]], count: int, seed: int) -> list[OpCase]:
    """Deal `count` random sizes to the ops with a roofline, until each size and op has a case."""
    draw = random.Random(seed)
    sizes = [_random_size(draw) for _ in range(count)]
    ops = [
        (record, [case.workload for case in group if case.workload])
        for group in groups
        if (record := group[0].record) and record.bandwidth_bound and group[0].workload
    ]
    if not ops:
        raise BadValue("random shapes are for the catalogue's ops that have a roof, and got none")
    draw.shuffle(ops)
    used: Counter[Any] = Counter()
    cases = []
    for number in range(max(count, len(ops))):
        record, workloads = ops[number % len(ops)]
        draw.shuffle(workloads)
        workload = min(workloads, key=lambda w: (used[w.dtype], used[w.layout, w.dtype]))
        used.update([workload.dtype, (workload.layout, workload.dtype)])
        workload = dataclasses.replace(workload, size=sizes[number % count])
        cases.append(from_workload(record, workload))
    return cases


def _random_size(draw: random.Random) -> tuple[int, int, int, int]:
    """Each extent is log-uniform, and is rounded to no multiple of anything."""
    while True:
        n, h, w, c = (round(low * (high / low) ** draw.random()) for low, high in _EXTENTS)
        if _ELEMENTS[0] <= math.prod((n, h, w, c)) <= _ELEMENTS[1]:
            return n, h, w, c


def case_of(result: Result) -> OpCase:
    """The case that gave this result."""
    if (record := RECORDS.get(result["op"])) and "shape" in result:
        layout, dtype = result["layout"], result["dtype"]
        size = size_of(tuple(result["shape"]), layout)
        for listed in record.workloads:
            case = from_workload(record, Workload(size, layout, dtype, listed.attributes))
            if case.label == result["case"]:
                return case
    raise BadValue(
        "only the catalogue's ops with their usual attributes can be run again from a file, "
        f"got {result['op']} {result['case']}"
    )
