"""The worker's check of a candidate, with Python functions for kernels."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from te_ops import Spec
from te_ops._tuning import worker
from te_ops._tuning.devices import Cpu

VALUES = np.arange(1, 9, dtype="float32")


def right(x, y):
    y[:8] = 2 * x[:8]


def in_another_order(x, y):
    y[:8] = np.nextafter(2 * x[:8], np.float32(0))


def slightly_off(x, y):
    y[:8] = 2.001 * x[:8]


def misses_the_tail(x, y):
    y[:7] = 2 * x[:7]


def writes_past_the_end(x, y):
    right(x, y)
    y[8] = 0


def changes_its_input(x, y):
    right(x, y)
    x[0] = 0


def slow_and_changes_its_input(x, y):
    changes_its_input(x, y)
    return 2.0


def quick(x, y):
    right(x, y)
    return 0.5


class PythonDevice(Cpu):
    def link(self, artifact, addresses, extents):
        views = [np.ctypeslib.as_array((ctypes.c_float * 9).from_address(a)) for a in addresses]
        return lambda: artifact.function(*views) or 1.0


@pytest.fixture
def bench(monkeypatch):
    signature = SimpleNamespace(outputs=[Spec((8,), "float32")])

    def decode(name):
        return SimpleNamespace(signature=signature, function=globals()[name.decode()])

    monkeypatch.setattr(worker.artifact, "decode", decode)
    return worker._KernelArrays(PythonDevice(None), b"right", [VALUES.view("uint8")], {})


def test_rounding_may_differ(bench):
    assert bench.compare(b"right", b"in_another_order", 3) == [[1.0] * 3] * 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (b"slightly_off", "8 of 8 elements"),
        (b"misses_the_tail", "1 of 8 elements"),
        (b"writes_past_the_end", "outside an output"),
        (b"changes_its_input", "changed an input"),
    ],
)
@pytest.mark.parametrize("bar", [None, 1.5])
def test_what_is_wrong(bench, name, message, bar):
    with pytest.raises(worker._Wrong, match=message):
        bench.compare(b"right", name, 3, bar)


def test_a_slow_candidate_is_cut_short_and_its_faults_are_no_others(bench):
    assert bench.compare(b"right", b"slow_and_changes_its_input", 5, 0.99) == [[1.0], [2.0]]
    assert bench.compare(b"right", b"quick", 5, 0.99) == [[1.0] * 5, [0.5] * 5]
    with pytest.raises(worker._Wrong):  # As a verdict asks.
        bench.compare(b"right", b"slow_and_changes_its_input", 5)
