"""kill -9 in the middle of a build, a cache write or a save."""

import itertools
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import te_ops
from te_ops._runtime import cache, files, tally
from tests.faults.support import X, assert_no_entry_is_damaged, check, scaled_sums, start, status_of


def during_builds(count):
    """At even steps through a cold call, so mostly in the compiler's native code."""
    check(1)
    began = time.monotonic()
    assert status_of(start(check, 2)) == 0
    duration, killed = time.monotonic() - began, 0

    def build_and_wait(factor):
        check(factor)
        signal.pause()

    for factor in range(3, 3 + count):
        child = start(build_and_wait, factor)
        time.sleep(duration * (factor - 2) / count)
        os.kill(child, signal.SIGKILL)
        killed += status_of(child) == -signal.SIGKILL
        assert_no_entry_is_damaged()
        check(factor)
    assert not os.listdir(os.environ["TMPDIR"])
    return killed


def during_writes():
    """Before each line that a write runs, a reader finds the old content or all of the new."""
    name, old, new = cache.entry_name(cache.GLUE, "replaced"), b"old", bytes(200_000)
    seen = []
    cache.write(name, old)
    for _ in _kill_at_each_line(lambda: cache.write(name, new)):
        seen.append(cache.read(name))
        cache.write(name, old)
    assert set(seen) == {old, new}

    path, factors = Path("kernel.teops"), []
    first, second = scaled_sums(1).compile(X), scaled_sums(2).compile(X)
    first.save(path)
    for _ in _kill_at_each_line(lambda: second.save(path)):
        loaded = te_ops.load(path)
        factor = round(loaded(X)[0] / X.sum(0)[0])
        check(factor, loaded)
        factors.append(factor)
        first.save(path)
    assert set(factors) == {1, 2}

    left = [path for path in cache.directory().iterdir() if files.TEMPORARY.fullmatch(path.name)]
    assert left
    for path in left:
        os.utime(path, (0, 0))
    cache.write(name, old)
    assert not any(path.exists() for path in left)
    return len(seen) + len(factors)


def during_counts():
    """A writer dies at each line of the tally's code. Minutes later the cap holds again."""
    os.environ["TE_OPS_CACHE_MAX_MB"] = "0.1"
    names = (cache.entry_name(cache.GLUE, str(number)) for number in itertools.count())
    for _ in range(100):
        cache.write(next(names), bytes(1000))
    tally.remove(cache.directory())
    killed, victim = 0, next(names)
    for _ in _kill_at_each_line(lambda: cache.write(victim, bytes(1000)), tally):
        with mock.patch.object(time, "time", return_value=time.time() + 301):
            for _ in range(8):
                cache.write(next(names), bytes(1000))
                assert cache.size() <= cache.capacity()
        tally.remove(cache.directory())
        killed += 1
    return killed


def _kill_at_each_line(action, module=files):
    """Yields after each kill, until the action gets to its end."""
    for line in itertools.count():
        status = status_of(start(_die_at, line, action, module))
        if status == 0:
            return
        assert status == -signal.SIGKILL
        yield


def _die_at(line, action, module):
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_filename == module.__file__ else None

    sys.settrace(trace)
    action()
