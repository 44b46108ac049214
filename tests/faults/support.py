"""What the scenarios share. They run in a process of their own, which forks a child per fault."""

import contextlib
import importlib
import json
import os
import pkgutil
import signal
import sys
import tempfile
import traceback

import numpy as np
from numpy.testing import assert_array_equal

import te_ops
from te_ops import _libraries
from te_ops._runtime import cache
from te_ops.lang import topi
from tests.runtime.small_ops import ramp

X = ramp(64, 24)
#: A child that takes this long has hung.
PATIENCE_SECONDS = 280


def serve():
    """Run the scenario that each line of input names, and print its exit status."""
    _libraries.import_compiler()
    importlib.import_module("te_ops._pipeline.package")
    importlib.import_module("te_ops._codegen.cpu.backend")
    for line in sys.stdin:
        print(status_of(start(_run_scenario, *json.loads(line))), flush=True)


def _run_scenario(name, arguments, folder):
    signal.alarm(5 * PATIENCE_SECONDS)
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    os.mkdir("work"), os.mkdir("temporary")
    os.chdir("work")
    os.environ["TE_OPS_CACHE_DIR"] = f"{folder}/work/cache"
    os.environ["TMPDIR"] = tempfile.tempdir = f"{folder}/temporary"
    count = pkgutil.resolve_name(f"tests.faults.{name}")(*arguments)
    print(f"faults or steps: {count}", flush=True)
    assert count > 0


def scaled_sums(factor):
    """A new op, so that it has nothing in memory. Each factor is another kernel."""

    @te_ops.op
    def scaled_sums(x):
        return topi.sum(x * float(factor), axis=0)

    return scaled_sums


def check(factor, op=None, x=X):
    assert_array_equal((op or scaled_sums(factor))(x), x.sum(0) * np.float32(factor), strict=True)


def start(function, *arguments):
    """Call a function in a forked child, and return the child's id."""
    sys.stdout.flush()
    if child := os.fork():
        return child
    signal.alarm(PATIENCE_SECONDS)
    try:
        function(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def in_child(function, *arguments):
    assert status_of(start(function, *arguments)) == 0, (function.__name__, arguments)


def assert_no_entry_is_damaged():
    assert "damaged" not in map(cache.describe, cache.entries())


@contextlib.contextmanager
def refused(message):
    try:
        yield
    except te_ops.Error as error:
        assert message in str(error), error
    else:
        raise AssertionError(f"expected an error about {message!r}")
