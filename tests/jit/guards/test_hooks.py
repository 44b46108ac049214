"""Guards beside debuggers, coverage and profilers, which go on working."""

import cProfile
import io
import pdb
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import te_ops

pytestmark = pytest.mark.filterwarnings("error:.*cannot guard")

X = np.ones(2, "float32")


def gain_of(settings):
    gain = settings.gain
    return gain


FIRST = gain_of.__code__.co_firstlineno


@pytest.fixture
def settings():
    hook = sys.gettrace()
    yield SimpleNamespace(gain=2.0)
    sys.settrace(hook)


def assert_follows(op, settings):
    assert op.compile(X)._guards.hold() and op(X)[0] == 2
    settings.gain = 5.0
    assert op(X)[0] == 5


def debugger(*commands):
    given, printed = io.StringIO("\n".join(commands) + "\n"), io.StringIO()
    return pdb.Pdb(stdin=given, stdout=printed, nosigint=True, readrc=False), printed


def test_a_trace_function_sees_what_it_would_have(settings):
    op, events = te_ops.op(lambda x: x * gain_of(settings)), []

    def hook(frame, event, _):
        if frame.f_code is gain_of.__code__:
            events.append((event, frame.f_lineno - FIRST))
            return hook

    sys.settrace(hook)
    op(X)
    assert sys.gettrace() is hook
    assert events == [("call", 0), ("line", 1), ("line", 2), ("return", 2)]
    assert_follows(op, settings)


def test_under_coverage(settings):
    coverage = pytest.importorskip("coverage").Coverage(data_file=None, include=[__file__])
    op = te_ops.op(lambda x: x * gain_of(settings))
    coverage.start()
    op(X)
    coverage.stop()
    assert {FIRST + 1, FIRST + 2} <= set(coverage.get_data().lines(__file__))
    assert_follows(op, settings)


def test_under_a_profiler(settings):
    op = te_ops.op(lambda x: x * gain_of(settings))
    with cProfile.Profile() as profile:
        op(X)
    assert gain_of.__code__ in [entry.code for entry in profile.getstats()]
    assert_follows(op, settings)


def test_a_breakpoint_that_is_cleared_and_left(settings):
    op = te_ops.op(lambda x: x * gain_of(settings) * settings.one)
    settings.one = 1.0
    commands = f"tbreak {__file__}:{FIRST + 1}", "continue", "p settings.gain * 21", "continue"
    session, printed = debugger(*commands)
    session.runcall(lambda: op(X))
    assert "42.0" in printed.getvalue()
    assert_follows(op, settings)
    settings.one = 0.0
    assert op(X)[0] == 0


@pytest.mark.parametrize("steps", [[], ["next"], ["step"] * 4, ["return", "step", "step"]])
def test_a_debugger_that_starts_inside_the_op(steps, settings):
    session, printed = debugger("p 6 * 7", *steps, "continue", "continue")

    def stop():
        session.set_trace()
        return 1.0

    op = te_ops.op(lambda x: x * stop() * gain_of(settings))
    op(X)
    assert "42" in printed.getvalue()
    settings.gain = 5.0
    assert op(X)[0] == 5


def test_a_first_call_at_a_debuggers_prompt(settings):
    op = te_ops.op(lambda x: x * gain_of(settings))
    session, printed = debugger("p float(op(X)[0]) * 21", "continue")
    session.runcall(lambda op: None, op)
    assert "42.0" in printed.getvalue()
    assert_follows(op, settings)


def test_an_error_in_the_op_leaves_no_hook():
    before = sys.gettrace()
    with pytest.raises(te_ops.Error, match="ZeroDivisionError"):
        te_ops.op(lambda x: 1 / 0)(X)
    assert sys.gettrace() is before
    assert sys.version_info < (3, 12) or sys.monitoring.get_tool(4) is None
