import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import te_ops
from te_ops._runtime.cpu import host, threads
from tests.runtime import modes, probe
from tests.runtime.small_ops import summarise

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's thread ids")


@pytest.fixture
def use_threads():
    """Sets our thread count and PyTorch's."""
    torch_threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:

        def use(ours, torchs):
            patch.setenv("TE_OPS_NUM_THREADS", str(ours))
            torch.set_num_threads(torchs)
            threads.refresh()

        yield use
    torch.set_num_threads(torch_threads)
    threads.refresh()


@pytest.fixture
def saved_probe(tmp_path):
    probe.build().save(tmp_path / "probe.teops")
    return tmp_path / "probe.teops"


def test_one_thread_is_the_caller(use_threads):
    use_threads(1, 2)
    assert probe.chunk_threads(probe.build()) == [threading.get_native_id()]
    assert threads.pool() == "the calling thread"


@pytest.mark.parametrize(
    ("ours", "torchs", "pool"),
    [(4, 1, "own"), (2, 1, "own"), (3, 2, "own"), (3, 3, "OpenMP"), (2, 3, "OpenMP")],
)
def test_loops_run_on_as_many_threads_as_asked(use_threads, ours, torchs, pool):
    if host.was_forked() and pool == "OpenMP":
        pytest.skip("a forked process keeps away from OpenMP")
    use_threads(ours, torchs)
    posts = threads.refresh().posts
    ran_on = probe.chunk_threads(probe.build())
    assert (len(ran_on), len(set(ran_on))) == (8 * ours, ours)
    assert pool in threads.pool()
    assert threads.refresh().posts - posts == (pool == "own")


@pytest.mark.parametrize("torchs", [1, 2])
def test_an_error_on_any_thread_reaches_the_caller(use_threads, torchs):
    use_threads(2, torchs)
    for failing_chunk in range(3):
        with pytest.raises(te_ops.Error, match="probe: a chunk failed"):
            probe.build()(failing_chunk)
    assert len(probe.chunk_threads(probe.build())) == 16


@pytest.mark.parametrize("torchs", [1, 3])
def test_several_python_threads_get_the_same_bits(use_threads, torchs):
    xs = np.random.default_rng(0).standard_normal((4, 2048, 128), np.float32)
    use_threads(1, 1)
    expected = [summarise(x).total for x in xs]
    assert "__TVMBackendParallelLaunch" in summarise.compile(xs[0]).source()
    use_threads(3, torchs)

    def total(i):
        torch.set_num_threads(torchs)  # OpenMP keeps this for each thread.
        return summarise(xs[i % 4]).total

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(total, range(200))), expected * 50)


def test_our_workers_do_not_flush_to_zero_though_an_earlier_release_leads_them(python, saved_probe):
    code = """
        import sys, numpy as np, te_ops
        from tests.runtime import modes

        earlier = te_ops.load("tests/fixtures/column_sums_v1.teops")
        x = np.ones((4096, 64), "float32")
        assert earlier(x)[1][0] == 4096  # Workers run the first kernel's glue.
        modes.check_new_workers(te_ops.load(sys.argv[1]))
        assert earlier(x)[1][0] == 4096
    """
    python(code, saved_probe, TE_OPS_NUM_THREADS="2")


def test_pytorchs_threads_keep_flush_to_zero_for_its_own_ops(use_threads):
    if host.was_forked():
        pytest.skip("a forked process keeps away from OpenMP")
    use_threads(3, 3)
    kernel, tiny = probe.build(), torch.from_numpy(modes.denormals(1 << 18))

    def with_a_new_team():
        torch.set_num_threads(3)
        assert "OpenMP" in threads.pool()
        with modes.set_to(modes.FLUSH):
            assert len(set(probe.chunk_threads(kernel))) == 3
            assert not (tiny * 2).view(torch.int32).any()
        assert len(set(probe.chunk_threads(kernel))) == 3

    with ThreadPoolExecutor(1) as pool:
        pool.submit(with_a_new_team).result()


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", "100000"])
def test_a_bad_thread_count(monkeypatch, value):
    monkeypatch.setenv("TE_OPS_NUM_THREADS", value)
    with pytest.raises(te_ops.Error, match="TE_OPS_NUM_THREADS must be from 1"):
        threads.count()


@pytest.mark.parametrize(
    ("ours", "openmps", "count"),
    [
        ("", "1", 1),
        ("", " 3,2", 3),
        ("", "100000", 4096),
        ("2", "1", 2),
        *(("", bad, 7) for bad in ("", "0", "-1", "two", ",2")),
    ],
)
def test_omp_num_threads_counts_unless_ours_is_set(monkeypatch, ours, openmps, count):
    monkeypatch.setenv("TE_OPS_NUM_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmps)
    monkeypatch.setattr(host, "usable_cpus", lambda: 7)
    assert threads.count() == count


@pytest.mark.skipif(host.usable_cpus() < 2, reason="needs two CPUs")
@pytest.mark.parametrize(
    "binding",
    [{"OMP_PROC_BIND": "true"}, {"GOMP_CPU_AFFINITY": "{1} {0}"}],
)
def test_openmp_binds_the_main_thread_and_not_our_workers(python, saved_probe, binding):
    code = """
        import ctypes, os, sys, te_ops
        from te_ops._runtime.cpu import threads
        from te_ops._tuning.process import Child
        from tests.runtime.probe import chunk_threads

        allowed = set(sorted(os.sched_getaffinity(0))[:2])
        os.sched_setaffinity(0, allowed)
        os.environ.pop("OMP_NUM_THREADS", None)
        ctypes.CDLL(sys.argv[2])
        (place,) = os.sched_getaffinity(0)
        kernel = te_ops.load(sys.argv[1])

        def masks():
            (worker,) = set(chunk_threads(kernel)) - {os.getpid()}
            return [os.sched_getaffinity(thread) for thread in (0, worker)]

        assert masks() == [{place}, allowed]
        if not (child := os.fork()):
            os._exit(masks() != [{place}, allowed])
        assert os.waitpid(child, 0)[1] == 0

        tuner = Child.spawn("te_ops._tuning.worker")
        assert os.sched_getaffinity(tuner._pid) == allowed
        tuner.end()

        os.sched_setaffinity(0, allowed - {place})  # The program's own choice stands.
        assert threads.count() == 1
    """
    cpus = sorted(os.sched_getaffinity(0))
    settings = {name: value.format(*cpus) for name, value in binding.items()}
    maps = Path("/proc/self/maps").read_text()
    openmp = re.search(r"/.*/libgomp.*", maps)[0]  # PyTorch's, without the seconds of its import
    python(code, saved_probe, openmp, TE_OPS_NUM_THREADS="", **settings)


def test_affinity_and_fork(python, saved_probe):
    code = """
        import os, signal, sys, time, te_ops
        from te_ops._runtime.cpu import host
        from tests.runtime.probe import chunk_threads

        allowed, environment = os.sched_getaffinity(0), dict(os.environ)
        kernel = te_ops.load(sys.argv[1])
        expected = min(host.usable_cpus(), 4)
        os.environ["TE_OPS_NUM_THREADS"] = environment["TE_OPS_NUM_THREADS"] = str(expected)
        ran_on = set(chunk_threads(kernel))
        assert len(ran_on) == expected
        assert all(os.sched_getaffinity(thread) == allowed for thread in ran_on)
        assert os.environ == environment

        def state(thread):
            return open(f"/proc/self/task/{thread}/stat").read().rpartition(")")[2].split()[0]

        signal.alarm(200)
        while any(state(thread) != "S" for thread in ran_on - {os.getpid()}):
            time.sleep(0.01)  # Idle workers go to sleep.

        def in_child():
            if not (child := os.fork()):
                signal.alarm(60)
                if "torch" in sys.modules:
                    sys.modules["torch"].ones(1 << 20).sum()
                sys.exit(len(set(chunk_threads(kernel))) != expected)  # a full exit, not _exit
            return os.waitpid(child, 0)[1]

        print(in_child())
        import torch
        torch.ones(1 << 20).sum()
        chunk_threads(te_ops.load(sys.argv[1]))
        print(in_child())

        del os.environ["TE_OPS_NUM_THREADS"]
        os.environ.pop("OMP_NUM_THREADS", None)
        os.sched_setaffinity(0, {min(allowed)})
        print(len(set(chunk_threads(te_ops.load(sys.argv[1])))), len(os.sched_getaffinity(0)))
    """
    assert python(code, saved_probe).splitlines() == ["0", "0", "1 1"]


def test_first_import_in_a_child_of_a_process_that_used_openmp(python, saved_probe):
    code = """
        import os, signal, sys, torch
        torch.set_num_threads(2)
        torch.ones(1 << 20).sum()
        if not (child := os.fork()):
            signal.alarm(100)
            import te_ops
            from tests.runtime.probe import chunk_threads
            print(len(set(chunk_threads(te_ops.load(sys.argv[1])))), flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert python(code, saved_probe, TE_OPS_NUM_THREADS="2").splitlines() == ["2", "0"]


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [2.5]),
        ("0::/outside/the/container", {"cpu.max": "100000 100000"}, [1.0]),
        ("1:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, [3.0]),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
        ("3:cpuset:/", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, []),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, quotas):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(host.cpu_quotas(membership, tmp_path)) == quotas


def test_a_quota_limits_the_threads(monkeypatch):
    monkeypatch.delenv("TE_OPS_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(host, "cpu_quotas", lambda *_: [0.5, 64])
    assert threads.count() == 1
