"""Times several calls in turns, so that changes in the machine's speed affect them alike."""

import contextlib
import resource
import statistics
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

ROUNDS = 7
#: A turn repeats a quick call for this long, and counts as the median of those calls.
_TURN_SECONDS = 0.015
#: A slow call sits out once it has had this many turns and this much time.
_ENOUGH_TURNS, _ENOUGH_SECONDS = 3, 1.0
#: So does a rival whose best turn took this many times as long as a usual one of another.
_OUTCLASSED = 1.5
_SPIN_LIMIT_SECONDS = 0.25
_THREADS = Path("/proc/self/task")


@dataclass
class Timing:
    """The seconds and page faults of one call, in each turn."""

    seconds: list[float] = field(default_factory=list)
    page_faults: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def as_json(self) -> dict[str, float]:
        return quartiles(self.seconds) | {"page_faults": statistics.median(self.page_faults)}


def quartiles(seconds: Sequence[float]) -> dict[str, float]:
    low, median, high = map(float, np.quantile(seconds, (0.25, 0.5, 0.75)))
    return {"seconds": median, "seconds_q25": low, "seconds_q75": high, "turns": len(seconds)}


def rotations(names: list[str], rounds: int) -> Iterator[str]:
    """Each name once a round. The order rotates, so that none always follows the same one."""
    for first in range(rounds):
        yield from names[first % len(names) :] + names[: first % len(names)]


def interleave(
    calls: Mapping[str, Callable[[], object]],
    rounds: int = ROUNDS,
    rivals: Collection[str] = (),
    contexts: Mapping[str, Callable[[], contextlib.AbstractContextManager[None]]] | None = None,
) -> dict[str, Timing]:
    """Give each call a turn in every round, so that all see the same machine.

    Of `rivals` only the fastest matters, so those that are far behind it stop early.
    A call's entry in `contexts` encloses each of its turns, and is not timed.
    """
    timings = {name: Timing() for name in calls}

    def sits_out(name: str) -> bool:
        taken = timings[name].seconds
        if len(taken) < _ENOUGH_TURNS:
            return False
        behind = name in rivals and min(taken) > _OUTCLASSED * min(
            timings[rival].median for rival in rivals
        )
        return behind or sum(taken) >= _ENOUGH_SECONDS

    for name in rotations(list(calls), rounds):
        if not sits_out(name):
            wait_for_idle_threads()
            with (contexts or {}).get(name, contextlib.nullcontext)():
                _take_turn(calls[name], timings[name])
    return timings


def _take_turn(call: Callable[[], object], timing: Timing) -> None:
    # An untimed call wakes the threads and refills the cache. A long call would not notice.
    if not timing.seconds or timing.median < 4 * _TURN_SECONDS:
        call()
    seconds: list[float] = []
    faults = _page_faults()
    deadline = time.perf_counter() + _TURN_SECONDS
    while not seconds or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    timing.page_faults.append((_page_faults() - faults) / len(seconds))
    timing.seconds.append(statistics.median(seconds))


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def wait_for_idle_threads() -> None:
    """Wait until the last call's workers stop spinning, or they would bill the next call."""
    if not _THREADS.is_dir():
        time.sleep(0.02)
        return
    deadline = time.monotonic() + _SPIN_LIMIT_SECONDS
    while _another_thread_runs() and time.monotonic() < deadline:
        time.sleep(0.001)


def _another_thread_runs() -> bool:
    for thread in _THREADS.iterdir():
        # A thread may end while we look.
        with contextlib.suppress(OSError):
            state = (thread / "stat").read_text().rpartition(") ")[2][:1]
            if state == "R" and int(thread.name) != threading.get_native_id():
                return True
    return False
