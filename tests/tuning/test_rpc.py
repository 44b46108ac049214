"""A tracker and servers, TVM's and ours, all on 127.0.0.1."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest

import te_ops
from te_ops._runtime.cpu.device import tuning_name
from te_ops._runtime.target import Target
from te_ops._tuning import rpc as _rpc
from te_ops._tuning import rpc_server, tune
from te_ops._tuning.jobs import Job
from tests.conftest import ROOT
from tests.tuning.support import PATIENT, X, stored, triple, wait_until

HOST = "127.0.0.1"
TRACKER = f"""
from te_ops import _libraries as libraries
libraries.import_compiler()
from tvm.rpc.tracker import PopenTrackerServerState
print(PopenTrackerServerState({HOST!r}, 29190, 29290, silent=True).port, flush=True)
"""
# What `tvm.rpc.Server` runs, without its second process.
STOCK_SERVER = f"""
import sys
sys.modules["torch"] = None  # TVM would spend seconds on it.
from tvm.rpc.server import PopenRPCServerState
tracker = {HOST!r}, int(sys.argv[1])
PopenRPCServerState({HOST!r}, 29400, 29500, tracker_addr=tracker, key=sys.argv[2]).thread.join()
"""


@pytest.fixture
def start():
    """Starts Python in a process group of its own, which ends with the test."""
    started = []

    def run(*arguments, **environment):
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield run
    for process in started:
        kill(process)
        process.communicate()


@pytest.fixture
def installed(tmp_path):
    """An environment that has this tree's entry point for TVM, however old the installation is."""
    pyproject = (ROOT / "pyproject.toml").read_text()
    entry = pyproject.partition('[project.entry-points."tvm.backends"]\n')[2].partition("\n")[0]
    metadata = tmp_path / "site" / f"te_ops-{te_ops.__version__}.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: te-ops\nVersion: {te_ops.__version__}\n")
    (metadata / "entry_points.txt").write_text("[tvm.backends]\n" + entry.replace('"', ""))
    return {"PYTHONPATH": f"{metadata.parent}{os.pathsep}{ROOT}"}


def kill(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def test_two_servers_measure_and_one_is_killed(start, installed, slow_default, monkeypatch):
    from tvm import rpc

    port = int(start("-c", TRACKER).stdout.readline())
    tracker = f"{HOST}:{port}"
    queues = rpc.connect_tracker(HOST, port)

    def wait_for(free, key="box"):
        wait_until(lambda: queues.summary()["queue_info"].get(key, {}).get("free") == free)

    # The first is like a server where te-ops is not installed.
    bare = start("-c", STOCK_SERVER, str(port), "bare", TVM_DEVICE_BACKEND_AUTOLOAD="0")
    stock = start("-c", STOCK_SERVER, str(port), "box", TE_OPS_NUM_THREADS="5", **installed)
    wait_for(1, "bare")
    with (
        pytest.warns(RuntimeWarning, match="without a server"),
        pytest.raises(te_ops.Error, match="install that in the server's Python"),
    ):
        te_ops.tune(triple, X, tracker=tracker, key="bare")
    kill(bare)
    wait_for(1)

    serve = "tuning", "serve", "--tracker", tracker, "--key", "box", "--port", "29300"
    ours = start("-m", "te_ops", *serve, "--host", HOST, TE_OPS_NUM_THREADS="5")
    assert f"on {HOST}:" in ours.stdout.readline()
    wait_for(2)

    with pytest.raises(te_ops.Error, match="has no server for the key 'other'"):
        te_ops.tune(triple, X, tracker=tracker, key="other")

    ask, asked, doomed = _rpc.RpcRunner.ask, [], [2, ours]

    def ask_and_kill(server, request):
        if request.header["do"] == "compare":
            asked.append(server)
        if len(stored("trial")) >= doomed[0]:
            kill(doomed[1])
        return ask(server, request)

    monkeypatch.setattr(_rpc.RpcRunner, "ask", ask_and_kill)
    with pytest.warns(RuntimeWarning, match="goes on without a server"):
        report = te_ops.tune(triple, X, trials=6, timeout=PATIENT, tracker=tracker, key="box")
    assert report.trials == 6 and not report.failures and len(set(asked[:3])) == 2
    assert report.best_seconds < report.default_seconds
    # The session is over, and the server that is left is free again.
    wait_for(1)

    # The records are for the device that measured, which has other threads than this process.
    monkeypatch.setenv("TE_OPS_NUM_THREADS", "1")
    assert "tuned" not in triple.compile(X).explain()
    monkeypatch.setenv("TE_OPS_NUM_THREADS", "5")
    assert {record.device for record in stored("trial")} == {tuning_name(Target("cpu"))}
    te_ops._jit.memory_cache.forget_all()
    assert "tuned configuration" in triple.compile(X).explain()

    # The last one goes too, after one more trial.
    doomed[:] = [7, stock]
    with pytest.raises(te_ops.Error, match="triple: every server has been lost"):
        te_ops.tune(triple, X, trials=6, timeout=PATIENT, tracker=tracker, key="box")
    assert len(stored("trial")) == 7


def test_a_server_listens_where_it_is_told_and_says_so(te_ops_command, monkeypatch):
    asked = []

    def refuse(host, *ports, custom_addr, **options):
        asked.append((host, custom_addr))
        raise OSError("no socket in this test")

    monkeypatch.setattr(rpc_server, "PopenRPCServerState", refuse)
    serve = "tuning", "serve", "--tracker", f"{HOST}:1", "--key", "box"
    assert "`host` must be" in te_ops_command(*serve, "--host", "").err
    assert f"cannot serve on {HOST}" in te_ops_command(*serve).err
    assert asked == [(HOST, HOST)]


def test_servers_measure_for_the_target_of_the_largest_kernel():
    small, large = Job.of_op(triple, [X[:2]], None), Job.of_op(triple, [X], "cuda")
    with pytest.warns(RuntimeWarning, match="not tuned: triple"):
        assert tune._of_one_target([small, large]) == [large]


def test_no_tracker():
    with socket.socket() as reserved:
        reserved.bind((HOST, 0))  # Ours, and not listening.
        with pytest.raises(te_ops.Error, match="no RPC tracker answers"):
            te_ops.tune(triple, X, tracker=f"{HOST}:{reserved.getsockname()[1]}", key="box")
