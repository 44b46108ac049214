import pytest

from te_ops import _libraries
from te_ops._jit import memory_cache
from tests.cli.conftest import te_ops_command  # noqa: F401

_libraries.import_compiler()


@pytest.fixture(autouse=True)
def _own_records(cache_dir):
    """No test sees another's records, or the kernels that it has rigged."""
    memory_cache.forget_all()
    yield
    memory_cache.forget_all()


@pytest.fixture
def one_at_a_time(monkeypatch):
    """Each candidate is built after the last has had its trial."""
    monkeypatch.setattr("te_ops._tuning.builder._MOST_CHILDREN", 1)


@pytest.fixture
def rig(monkeypatch):
    """Plant real faults and delays in CPU kernels: `change(steps)` gives the steps to emit."""
    from te_ops.schedules.cpu import entry

    functions = entry.functions

    def install(change):
        def rigged(graph, steps, *rest):
            return functions(graph, change(steps), *rest)

        monkeypatch.setattr(entry, "functions", rigged)

    return install


@pytest.fixture
def slow_default(rig):
    """Every group sleeps unless it is tuned, so any candidate wins, whatever the machine does."""
    from tests.tuning.support import calling

    rig(
        lambda steps: [*steps, *(calling("usleep", 3000) for s in steps if s.group and not s.tuned)]
    )
