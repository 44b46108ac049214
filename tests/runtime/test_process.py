"""What the program around te-ops does to it, and what te-ops does to that program."""

import ctypes
import logging
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import te_ops
from te_ops import _libraries
from te_ops.lang import te, topi
from tests.runtime import modes
from tests.runtime.small_ops import add, ramp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses glibc and libstdc++")

POSITIONS = np.array([2, 0], "int32")


@pytest.mark.parametrize("count", [5, 1 << 18])
def test_the_callers_flush_to_zero_does_not_reach_a_kernel(count):
    x = modes.denormals(count)
    with modes.set_to(modes.FLUSH):
        results = [add(x, x) for _ in range(2)]  # the general call, and the fast path
    assert_array_equal(np.array(results).view("i4"), [2 * x.view("i4")] * 2)


def test_nor_does_its_rounding():
    x, y = np.ones(5, "float32"), np.full(5, 1e-10, "float32")
    with modes.set_to(modes.UPWARD):
        result, numpys = add(x, y), x + y
    assert_array_equal(result, x)
    assert (numpys > x).all()


def test_a_kernel_that_fails_gives_the_mode_back():
    take = te_ops.op(lambda x, i: topi.take(x, i, axis=0))
    with modes.set_to(modes.FLUSH), pytest.raises(te_ops.Error, match="out of"):
        take(ramp(2), POSITIONS)


def test_a_tiny_constant_survives_a_build_under_flush_to_zero(cache_dir):
    tiny = modes.denormals(1000)[-1]
    factor = float(tiny)
    with modes.set_to(modes.FLUSH):
        kernel = te_ops.op(lambda x: x * factor).compile(ramp(4))
    assert_array_equal(kernel(ramp(4)).view("i4"), [0, 1000, 2000, 3000])


@pytest.mark.parametrize(
    ("function", "second", "warning"),
    [
        (lambda x, i: topi.take(x, i, axis=2), POSITIONS, "Fast mode"),
        (lambda x, y: topi.nn.batch_matmul(x, y), ramp(1, 2, 3, dtype="f2"), "different data type"),
    ],
)
def test_tvms_warnings_go_to_the_debug_log(capfd, caplog, function, second, warning):
    with caplog.at_level(logging.DEBUG, "te_ops"):
        te_ops.op(function)(ramp(1, 2, 3), second)
    assert capfd.readouterr() == ("", "")
    tvms = [record for record in caplog.records if not record.name.startswith("te_ops.")]
    assert {(record.name, record.levelname) for record in tvms} == {("te_ops", "DEBUG")}
    assert warning in caplog.text


def test_other_output_during_a_trace_gets_through_and_tvm_warns_outside_one(capfd):
    _libraries.import_compiler()
    process = ctypes.CDLL(None)
    write = process["_ZStlsISt11char_traitsIcEERSt13basic_ostreamIcT_ES5_PKc"]  # ostream << char *
    cerr = ctypes.byref(ctypes.c_void_p.in_dll(process, "_ZSt4cerr"))

    def talkative(x, i):
        topi.take(x, i)
        write(cerr, b"another library's\n")
        print("a user's own", file=sys.stderr)
        raise ValueError

    with pytest.raises(te_ops.Error):
        te_ops.op(talkative)(ramp(4), POSITIONS)
    assert capfd.readouterr().err == "a user's own\nanother library's\n"
    topi.take(te.placeholder((4,)), te.placeholder((2,), "int32"))
    assert "Fast mode" in capfd.readouterr().err


def test_exit_while_daemon_threads_call_load_and_compile(python):
    code = """
        import atexit, itertools, threading, time

        def join_one():
            calls.clear()
            while not calls:  # It is still at work, though te-ops was imported later.
                time.sleep(0.01)
            stop.set()
            polite.join()
            print("joined", flush=True)

        atexit.register(join_one)
        import numpy as np, te_ops
        from te_ops._runtime import shutdown

        shutdown._PATIENCE_SECONDS = 1000  # Waiting in vain then fails the test.
        x, stop, calls = np.ones((4096, 64), "float32"), threading.Event(), []
        factors, path = itertools.count(2.0), "tests/fixtures/column_sums_v1.teops"
        saved = te_ops.load(path)

        def compile_another():
            factor = next(factors)
            te_ops.op(lambda x: x * factor).compile(x)

        def repeat(action, until=threading.Event()):
            try:
                while not until.is_set():
                    action()
            finally:
                if until is not stop:
                    print("a daemon thread was unwound", flush=True)

        def start(*arguments):
            arguments[0]()
            thread = threading.Thread(target=repeat, args=arguments, daemon=True)
            thread.start()
            return thread

        start(compile_another)
        start(lambda: te_ops.load(path)(x))
        start(lambda: saved(x))
        start(lambda: te_ops.ops.relu(x))
        start(lambda: te_ops.ops.relu(x[:, ::2]))
        polite = start(lambda: calls.append(saved(x)[1]), stop)
    """
    assert python(code) == "joined"


def test_exit_does_not_wait_for_ever(python):
    code = """
        import threading, numpy as np, te_ops
        from te_ops._runtime import shutdown

        class Stuck:
            def __fspath__(self):
                arrived.set()
                threading.Event().wait()

        shutdown._PATIENCE_SECONDS, arrived = 0.05, threading.Event()
        threading.Thread(target=te_ops.load, args=[Stuck()], daemon=True).start()
        arrived.wait()
    """
    python(code)
