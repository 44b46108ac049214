"""A process that measures the kit's cases.

References and compilers take far longer than kernels, so many workers run at once, and each has
the GPU to itself only while it times. A kernel's fault ruins a CUDA context, and so ends only one.
"""

import contextlib
import fcntl
import multiprocessing
import os
import signal
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.kit.kernels import configurations
from te_ops._bench import measure_gpu, op_cases
from te_ops._bench.gpu import Gpu
from te_ops._bench.measure import failed, failure
from te_ops._bench.op_cases import OpCase
from te_ops._bench.peers import GPU_PEERS
from te_ops._errors import Error
from te_ops._jit.kernel import Kernel, load
from te_ops._runtime import devices
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload

#: An entry of the manifest's `cases`.
Entry = dict[str, Any]

#: A worker that holds the GPU for longer is taken to hang.
_HOLD_SECONDS = 90


def op_case_of(entry: Entry) -> OpCase:
    fields = entry["workload"] | {"size": tuple(entry["workload"]["size"])}
    return op_cases.from_workload(RECORDS[entry["op"]], Workload(**fields))


class Worker:
    """A worker process. It first sends ("ready", the GPU's description) or ("refused", why).

    It answers each case with ("done", result), or with ("spent", result) and then ends.
    """

    def __init__(self, folder: Path, rounds: int) -> None:
        #: The case that it is working on.
        self.entry: Entry | None = None
        self.connection, theirs = multiprocessing.Pipe()
        # A fork saves importing PyTorch again, and is safe as this process never starts CUDA.
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, self.connection, folder, rounds)
        )
        self._process.start()
        theirs.close()

    def give(self, entry: Entry, peers: Sequence[str]) -> None:
        self.entry = entry
        with contextlib.suppress(OSError):  # If it has died, `receive` says so.
            self.connection.send((entry, peers))

    def receive(self) -> tuple[str, Any]:
        entry, self.entry = self.entry, None
        with contextlib.suppress(EOFError, OSError):
            return self.connection.recv()
        self.stop()
        status = self._process.exitcode
        why = f"its process ended with status {status}"
        if status == -signal.SIGALRM:
            why = f"it held the GPU for over {_HOLD_SECONDS} s"
        return ("spent", failure(op_case_of(entry), Error(why))) if entry else ("refused", why)

    def stop(self) -> None:
        """End it, and any compiler that it has started."""
        if self.connection.closed:
            return
        self.connection.close()
        if self._process.pid:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # It may not have a group yet.
        self._process.join(timeout=1)


def _serve(connection: Connection, parents_end: Connection, folder: Path, rounds: int) -> None:
    os.setpgid(0, 0)
    parents_end.close()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    try:
        gpu = SharedGpu(folder)
        peers = {name: kind(gpu.put) for name, kind in GPU_PEERS.items()}
        connection.send(("ready", gpu.describe()))
    except Exception as error:
        connection.send(("refused", _reason(error)))
        return
    with contextlib.suppress(EOFError):
        while True:
            entry, names = connection.recv()
            op_case, rivals = op_case_of(entry), [peers[name] for name in names]
            try:
                result = measure_gpu.measure(op_case, gpu, rivals, rounds, _kernels(entry, folder))
            except Exception as error:
                connection.send(("spent", failure(op_case, Error(_reason(error)))))
                return
            connection.send(("done", result))


def _kernels(entry: Entry, folder: Path) -> dict[str, Kernel]:
    """A case's kernels: loaded from the kit, or compiled if it is the whole kit."""
    if entry["kernels"]:
        return {name: load(folder / file) for name, file in entry["kernels"].items()}
    built = configurations(op_case_of(entry))
    return {name: Kernel(devices.load(artifact)) for name, artifact in built.items()}


def _reason(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    traceback.print_exception(error)
    return failed(error)["detail"]


class SharedGpu(Gpu):
    """A GPU that workers share, or that one holds alone. A lock ends with its holder's process.

    Sharers overtake a worker that waits to be alone, so that compilers run side by side. It does
    not starve, since each of them soon waits for the same.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with self._locked(alone=False):  # Starting CUDA would disturb a timing too.
            super().__init__()

    @contextlib.contextmanager
    def in_use(self, *, alone: bool = False) -> Iterator[None]:
        with self._locked(alone), super().in_use():
            yield

    @contextlib.contextmanager
    def _locked(self, alone: bool) -> Iterator[None]:
        with open(self._folder / "gpu.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            signal.alarm(_HOLD_SECONDS)
            try:
                yield
            finally:
                signal.alarm(0)
                # Closing would not do, if a compiler has forked with the file open.
                fcntl.flock(lock, fcntl.LOCK_UN)
