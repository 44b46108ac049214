"""Builds that run side by side, without the lock."""

import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import te_ops
from te_ops import _libraries
from te_ops._jit import builders
from te_ops._runtime import artifact, devices, lock
from te_ops._runtime.cpu import host
from te_ops._runtime.target import HOST
from tests.runtime import modes

X = np.arange(40, dtype="float32")
LONG = 60  # seconds, after which a test has hung


def emit(function, target=HOST):
    _libraries.import_compiler()
    from te_ops._pipeline import package, trace

    traced = trace.trace(te_ops.op(function)._definition, [te_ops.Spec(X.shape, "float32")], {})
    return package.emit(traced, target)


def times(factor):
    return lambda x: x * factor


def run(built):
    return te_ops.Kernel(devices.load(built, None))(X)


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr(host, "usable_cpus", lambda: 3)


@pytest.mark.usefixtures("three_cores")
def test_builds_finish_while_the_caller_holds_the_lock_and_give_the_same_code():
    with lock.LOCK:
        builds = [builders.submit(emit(times(factor))) for factor in range(2, 8)]
        built = [build.result(LONG) for build in builds]
    assert_array_equal([run(each) for each in built], np.outer(range(2, 8), X))
    assert artifact.encode(built[0]) == artifact.encode(emit(times(2))())


@pytest.mark.usefixtures("three_cores")
def test_as_many_run_at_once_as_there_are_cores_and_one_that_waits_can_be_cancelled():
    started, go, ran = threading.Barrier(4), threading.Event(), []
    builds = [builders.submit(lambda: (started.wait(LONG), go.wait(LONG))[1]) for _ in range(3)]
    started.wait(LONG)
    dropped, last = builders.submit(lambda: ran.append(1)), builders.submit(lambda: ran.append(2))
    assert dropped.cancel()
    go.set()
    assert all(build.result() for build in builds)
    last.result()
    assert ran == [2]


def test_a_failure_of_llvm_comes_back_as_our_error(monkeypatch):
    finish = emit(times(2))
    monkeypatch.setattr("te_ops._codegen.cpu.backend._run_llvm", lambda *_: 1 / 0)
    with pytest.raises(te_ops.Error, match="compiling failed with ZeroDivisionError"):
        builders.submit(finish).result()


def test_without_threads_the_caller_builds(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert builders.submit(threading.get_ident).result(0) == threading.get_ident()


def test_llvms_global_options_wait_for_other_builds():
    target = devices.parse_target({"kind": "llvm", "cl-opt": ["-unroll-threshold:uint=100"]})
    emit(times(2), target)
    other = builders.submit(lambda: threading.Event().wait(0.5))
    finish = emit(times(2), target)
    assert other.done()
    assert_array_equal(run(finish()), 2 * X)


@pytest.mark.skipif(sys.platform != "linux", reason="uses glibc")
def test_a_builder_does_not_inherit_flush_to_zero(monkeypatch):
    finish, seen = emit(times(2)), []

    def run_llvm(*_):
        seen.append(modes.is_flushing())
        return "", b""

    monkeypatch.setattr("te_ops._codegen.cpu.backend._run_llvm", run_llvm)
    with lock.alone():
        pass  # The next builder is a new thread.
    with modes.set_to(modes.FLUSH):
        builders.submit(finish).result()
    assert seen == [False]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_fork_interrupt_and_exit_with_builds_in_flight(python):
    code = """
        import os, signal, threading, time
        from te_ops._jit import builders
        from te_ops._runtime import shutdown
        from tests.jit.test_builders import X, emit, run, times

        finish = emit(times(2))
        builds = [builders.submit(lambda: time.sleep(0.05) or finish()) for _ in range(8)]
        if not (child := os.fork()):
            is_right = all(build.done() for build in builds)
            is_right &= (run(builders.submit(emit(times(3))).result(60)) == 3 * X).all()
            os._exit(0 if is_right else 1)
        assert os.waitpid(child, 0)[1] == 0

        def for_ever():
            while True:
                finish()

        shutdown._PATIENCE_SECONDS = 1000  # Waiting in vain then fails the test.
        endless = builders.submit(for_ever)
        threading.Thread(target=builders.submit(for_ever).result, daemon=True).start()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            endless.result()
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert python(code) == "interrupted"
