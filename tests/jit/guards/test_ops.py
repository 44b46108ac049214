"""Guards in gradients, rules, threads, and ops that read nothing."""

import functools
import gc
import itertools
import threading
import time
import weakref
from types import CellType, FunctionType, SimpleNamespace

import numpy as np
import pytest

import te_ops
from te_ops._jit.guards import access_log, frames
from te_ops.lang import te, topi

pytestmark = pytest.mark.filterwarnings("error:.*cannot guard")

X = np.ones(2, "float32")


def scaled(x, settings):
    return x * settings.gain


def guards_of(op):
    return op.compile(X)._guards


def test_gradients_of_any_order_follow():
    settings = SimpleNamespace(gain=2.0)
    inner = te_ops.op(lambda x: scaled(x * x, settings))
    first = te_ops.grad(te_ops.op(lambda x: topi.sum(inner(x))))
    second = te_ops.vjp(first)
    for settings.gain in (2.0, 5.0):
        assert first(X)[0][0] == second(X, X)[0][0] == 2 * settings.gain


def test_a_rule_is_guarded_in_the_gradient_alone():
    settings = SimpleNamespace(gain=2.0)
    op = te_ops.op(lambda x: x)
    op.bprop(lambda x, *, out, dout: (scaled(dout, settings),))
    forward = guards_of(op)
    for settings.gain in (2.0, 5.0):
        assert te_ops.vjp(op)(X, X)[0][0] == settings.gain
    assert forward.hold()


def test_a_function_that_is_an_attribute_is_followed():
    settings = SimpleNamespace(gain=2.0)
    op = te_ops.op(lambda x, *, f: f(x)).bind(f=functools.partial(scaled, settings=settings))
    for settings.gain in (2.0, 5.0):
        assert op(X)[0] == settings.gain


def test_autoreload_of_the_ops_own_function():
    def function(x, *, by=2.0):
        return x * by

    op = te_ops.op(function)
    assert op(X)[0] == te_ops.vjp(op)(X, X)[0][0] == 2
    function.__kwdefaults__ = {"by": 5.0}
    assert op(X)[0] == te_ops.vjp(op)(X, X)[0][0] == 5
    function.__code__ = (lambda x, *, by: x * -by).__code__
    assert op(X)[0] == te_ops.vjp(op)(X, X)[0][0] == -5


def test_a_list_that_is_an_attributes_default():
    gains = [2.0]
    op = te_ops.op(lambda x, *, by=gains: x * by[0])
    for gains[0] in (2.0, 5.0):
        assert op(X)[0] == gains[0]


def test_a_partial_as_the_ops_function():
    function = functools.partial(lambda x, by: x * by, by=2.0)
    op = te_ops.op(function)
    for function.keywords["by"] in (2.0, 5.0):
        assert op(X)[0] == function.keywords["by"]


def test_a_list_that_only_tvm_reads():
    axes, x = [0], np.ones((2, 5), "float32")
    total = te_ops.op(lambda x: topi.sum(x, axes))
    assert total(x)[0] == 2
    axes[0] = 1
    assert total(x)[0] == 5


def test_each_kernel_has_the_guards_of_its_own_trace():
    short, long = SimpleNamespace(gain=2.0), SimpleNamespace(gain=2.0)
    op = te_ops.op(lambda x: scaled(x, short if len(x.shape) == 1 else long))
    guards = guards_of(op)
    assert op(X[None])[0, 0] == 2
    long.gain = 5.0
    assert (op(X[None])[0, 0], op(X)[0]) == (5, 2)
    assert guards_of(op) is guards


def test_what_the_trace_makes_is_neither_guarded_nor_kept():
    class Box:
        pass

    made = []

    @te_ops.op
    def op(x, *, axes):
        box, parts = Box(), [x + 1.0 for _ in axes]
        box.parts, box.cycle = parts, box
        made.append(weakref.ref(box))
        return [te.compute(x.shape, lambda i: box.parts[0][i] + parts[-1][i])]

    guards = guards_of(op.bind(axes=[0, 1]))._guards.values()
    assert {type(guard.owner) for guard in guards} == {FunctionType, CellType, dict}
    gc.collect()
    assert made[0]() is None


def test_a_weak_references_callback_is_not_the_ops_reading():
    entries, held = weakref.WeakValueDictionary(), [set()]
    entries["gone"] = held[0]
    guards = guards_of(te_ops.op(lambda x: held.clear() or x))
    entries["new"] = kept = set()
    assert guards.hold() and list(entries.values()) == [kept]


def test_nor_is_what_the_collector_runs():
    settings, enough = SimpleNamespace(gain=2.0), 3 * gc.get_threshold()[0]
    # One native call allocates it all, so the collection cannot fall inside a hook.
    op = te_ops.op(lambda x: [x, *map(list, itertools.repeat((), enough))][0])
    gc.callbacks.append(lambda *_: settings.gain)
    try:
        guards = guards_of(op)
    finally:
        gc.callbacks.pop()
    settings.gain = 5.0
    assert guards.hold() and gc.isenabled()


def test_the_catalogue_has_no_guards():
    assert not guards_of(te_ops.ops.relu)


def test_threads_with_settings_of_their_own():
    settings, results = threading.local(), {}
    op = te_ops.op(lambda x: scaled(x, settings))

    def work(gain):
        settings.gain = gain
        results[gain] = {float(op(X)[0]) for _ in range(20)}

    threads = [threading.Thread(target=work, args=[gain]) for gain in (2.0, 5.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {2: {2}, 5: {5}}


def test_what_another_thread_reads_during_the_trace_is_its_own():
    mine, theirs = SimpleNamespace(gain=2.0), SimpleNamespace(gain=0)
    go, done = threading.Lock(), threading.Lock()
    go.acquire(), done.acquire()

    def meanwhile():
        with go:
            scaled(time.time(), theirs)
        done.release()

    def function(x):
        scaled(x, mine)
        go.release()
        done.acquire()
        return scaled(x, mine)

    (thread := threading.Thread(target=meanwhile)).start()
    guards = guards_of(te_ops.op(function))
    thread.join()
    theirs.gain = 1
    assert guards.hold()
    mine.gain = 5.0
    assert not guards.hold()


def test_a_write_between_the_guards_read_and_the_ops(monkeypatch):
    settings, read, races = SimpleNamespace(gain=2.0), access_log.AccessLog.read, [5.0]

    def raced(self, expression, owner, *rest, **more):
        value = read(self, expression, owner, *rest, **more)
        if owner is settings and races:
            settings.gain = races.pop()
        return value

    monkeypatch.setattr(access_log.AccessLog, "read", raced)
    op = te_ops.op(lambda x: scaled(x, settings))
    assert op(X)[0] == 5
    settings.gain = 2.0
    assert op(X)[0] == 2


def test_one_warning_names_each_line_and_can_be_an_error():
    steps = itertools.repeat(2.0)

    @te_ops.op
    def restless(x):
        x = x * next(steps)
        return x * (time.time() > 0)

    for _ in range(2):
        with pytest.raises(RuntimeWarning, match=r"restless .*`steps`; .*time\(\)` \(.*ops.py:\d"):
            restless(X)


def test_a_python_whose_frames_are_unknown_warns(monkeypatch):
    monkeypatch.setattr(frames, "ARE_READABLE", False)
    with pytest.warns(RuntimeWarning, match="cannot follow this build of Python"):
        assert te_ops.op(lambda x: x * 2.0)(X)[0] == 2
