"""Each compile logs one line that says why it was needed."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest

import te_ops

X = np.ones((4, 6), "float32")
SETTINGS = SimpleNamespace(gain=2.0)

pytestmark = pytest.mark.usefixtures("cache_dir")


def amplify(x, y, *, offset=0.0):
    return x * SETTINGS.gain + y + offset


@pytest.fixture
def logged(caplog):
    """What has been logged since it was last asked."""
    caplog.set_level(logging.INFO, "te_ops")

    def take():
        messages = caplog.messages
        caplog.clear()
        return messages

    return take


def test_a_first_call_has_one_line_and_a_hit_has_none(logged):
    op = te_ops.op(amplify)
    op(X, X)
    assert logged() == [
        "compiling amplify(x: float32[4,6], y: float32[4,6], offset=0.0) -> float32[4,6] for cpu: "
        "it has no kernel yet"
    ]
    op(X, X)
    te_ops.op(amplify)(X, X)  # From the disk.
    assert logged() == []


def test_the_reason_is_the_difference_from_the_nearest_kernel(logged, monkeypatch):
    def reason():
        (line,) = logged()
        return line.rpartition(": ")[2]

    op = te_ops.op(amplify)
    op(X, X)
    logged()
    op(X[:2], X[:2])
    assert reason() == "`x` was float32[4,6], `y` was float32[4,6]"
    op(X, X[0])
    assert reason() == "`y` was float32[4,6]"
    op(X[:2], X[:2], offset=1.0)
    assert reason() == "its attributes were offset=0.0"
    op.compile(X, X, target="cuda:sm_90")
    assert reason() == "the target was cpu"
    monkeypatch.setattr(SETTINGS, "gain", 3.0)
    op(X, X)
    assert reason() == "`gain`, which it reads, has changed"
