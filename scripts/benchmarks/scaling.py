"""How an op's time changes with ten times the data, and with the number of threads."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator

from te_ops._bench import measure, subjects
from te_ops._bench.figures import Result
from te_ops._bench.roof import Roof
from te_ops._bench.subjects import count_passes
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


def roofs() -> tuple[Roof, Roof]:
    """On all threads, and on one."""
    with _one_thread():
        single = Roof()
    return Roof(), single


def scale(record: Record, workload: Workload, roof: tuple[Roof, Roof], rounds: int) -> Result:
    """Only the smaller size is checked: a reference of the larger would take gigabytes."""
    subject = subjects.from_workload(record, workload)
    n, h, w, c = workload.size
    small = subject.make(False)
    large = record.case(dataclasses.replace(workload, size=(GROWTH * n, h, w, c)))

    def call(case: Case) -> Callable[[], object]:
        return functools.partial(record.op, *case.inputs, **case.attributes)

    calls = {"base": call(small), "one_thread": call(small), "large": call(large)}
    outputs, expected = as_arrays(calls["base"]()), record.expected(small)
    with _one_thread():
        alone = calls["one_thread"]()
    if difference := record.mismatch(outputs, expected) or record.mismatch(alone, expected):
        raise Error(f"{record.name} is wrong on {subject.label}: {difference}")
    mix = measure.traffic(subject, small, outputs, count_passes(subject.compile()), 0)["streams"]
    streams = {"roof": roof[0].fastest(*mix), "roof_one_thread": roof[1].fastest(*mix)}
    everything = calls | {name: stream.run for name, stream in streams.items()}
    timings = interleave(everything, rounds, contexts={"one_thread": _one_thread})
    bandwidth = {name: stream.bytes / timings[name].median for name, stream in streams.items()}
    return measure.describe(subject) | {
        "growth": timings["large"].median / timings["base"].median,
        "thread_gain": timings["one_thread"].median / timings["base"].median,
        "roof_thread_gain": bandwidth["roof"] / bandwidth["roof_one_thread"],
        **{name: timings[name].as_json() for name in calls},
    }
