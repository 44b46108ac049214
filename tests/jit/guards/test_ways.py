"""An op follows each way of reading Python's state, or warns that it cannot."""

import warnings

import numpy as np
import pytest

import te_ops
from te_ops._jit import memory_cache
from te_ops._jit.lookup import Lookup
from te_ops.lang import te
from tests.jit.guards.ways import FOLLOWED, IGNORED, PRELUDE, WARNED

pytestmark = pytest.mark.filterwarnings("error:.*cannot guard")

X = np.ones(2, "float32")


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Runs a way's source. Returns its module's names, and the function that changes the state."""
    monkeypatch.setenv("GAIN", "")
    monkeypatch.delenv("GAIN")
    (file := tmp_path / "gain").write_text("2")

    def run(name, source):
        names = {"__name__": "settings", "FILE": file}
        if ":" in name:
            package = name.partition(":")[0]
            names[package] = pytest.importorskip(package)
        source, _, change = source.partition(" -- ")
        exec(PRELUDE + source, names)
        return names, lambda: exec(change, names)

    return run


@pytest.fixture
def traces(monkeypatch):
    """The definitions whose kernels were not in memory."""
    made = []

    def counted(request, **keywords):
        made.append(request.definition)
        return Lookup(request, **keywords)

    monkeypatch.setattr(memory_cache, "Lookup", counted)
    return made


def scaling(names):
    """The state is read in a function that TVM calls back."""
    return te_ops.op(lambda x: te.compute(x.shape, lambda i: x[i] * float(names["read"]())))


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_change_is_followed(name, load, traces):
    names, change = load(name, FOLLOWED[name])
    op = scaling(names)
    assert [op(X)[0] for _ in range(3)] == [2] * 3
    change()
    assert [op(X)[0] for _ in range(3)] == [5] * 3
    assert traces.count(op._definition) == 2


@pytest.mark.parametrize("name", WARNED)
def test_what_cannot_be_guarded_is_named_once(name, load):
    named, source = WARNED[name]
    op = scaling(load(name, source)[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        op(X), op(X), op(X[:1]), te_ops.vjp(op)(X, X)
    (warning,) = caught
    assert warning.category is RuntimeWarning
    assert named in str(warning.message) and "as an attribute" in str(warning.message)
    assert warning.filename == "<string>"


@pytest.mark.parametrize("name", IGNORED)
def test_what_the_trace_did_not_read_is_free_to_change(name, load, traces):
    names, change = load(name, IGNORED[name])
    op = scaling(names)
    for _ in range(2):
        assert op(X)[0] == op(X[:1])[0] == 2
        change()
    assert len(traces) == 2
