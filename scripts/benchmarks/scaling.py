"""How an op's time changes with ten times the data, and with the number of threads."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator

from te_ops._bench import measure, op_cases
from te_ops._bench.figures import Result
from te_ops._bench.op_cases import count_passes
from te_ops._bench.roofline import Roofline
from te_ops._bench.timing import interleave
from te_ops._errors import Error
from te_ops._runtime.cpu import threads
from te_ops.ops._core.record import Record, as_arrays
from te_ops.ops._core.samples import Case, Workload

GROWTH = 10
_VARIABLE = "TE_OPS_NUM_THREADS"


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    before = os.environ.get(_VARIABLE, "")
    os.environ[_VARIABLE] = "1"
    threads.refresh()
    try:
        yield
    finally:
        os.environ[_VARIABLE] = before
        threads.refresh()


def rooflines() -> tuple[Roofline, Roofline]:
    """The roofline on all threads, and on one."""
    with _one_thread():
        single = Roofline()
    return Roofline(), single


def scale(
    record: Record, workload: Workload, roofline: tuple[Roofline, Roofline], rounds: int
) -> Result:
    """Time both sizes. Only the smaller is checked: the larger's reference takes gigabytes."""
    op_case = op_cases.from_workload(record, workload)
    n, h, w, c = workload.size
    small = op_case.make(False)
    large = record.case(dataclasses.replace(workload, size=(GROWTH * n, h, w, c)))

    def call(case: Case) -> Callable[[], object]:
        record.op.bind(**case.attributes).compile(*case.inputs)  # So the call has a fixed kernel.
        return functools.partial(record.op, *case.inputs, **case.attributes)

    calls = {"base": call(small), "one_thread": call(small), "large": call(large)}
    outputs, expected = as_arrays(calls["base"]()), record.expected(small)
    with _one_thread():
        alone = calls["one_thread"]()
    if difference := record.mismatch(outputs, expected) or record.mismatch(alone, expected):
        raise Error(f"{record.name} is wrong on {op_case.label}: {difference}")
    mix = measure.traffic(op_case, small, outputs, count_passes(op_case.compile()), 0)["streams"]
    streams = {"roof": roofline[0].fastest(*mix), "roof_one_thread": roofline[1].fastest(*mix)}
    everything = calls | {name: stream.run for name, stream in streams.items()}
    timings = interleave(everything, rounds, contexts={"one_thread": _one_thread})
    bandwidth = {name: stream.bytes / timings[name].median for name, stream in streams.items()}
    return measure.describe(op_case) | {
        "growth": timings["large"].median / timings["base"].median,
        "thread_gain": timings["one_thread"].median / timings["base"].median,
        "roof_thread_gain": bandwidth["roof"] / bandwidth["roof_one_thread"],
        **{name: timings[name].as_json() for name in calls},
    }
