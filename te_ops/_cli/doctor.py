"""The `doctor` command."""

from collections.abc import Callable

import numpy as np

from te_ops import _libraries
from te_ops._bench import machine
from te_ops._bench.display import megabytes
from te_ops._bench.gpu import Gpu
from te_ops._bench.peers import PEERS
from te_ops._cli.cache import usage
from te_ops._errors import Error, Unsupported
from te_ops._jit.op import op
from te_ops._runtime import cache, records
from te_ops._runtime.cpu import host, threads
from te_ops._runtime.cuda import compiler, driver
from te_ops.lang import topi


def doctor() -> None:
    """Check the installation, and build and run a small kernel."""
    checks: dict[str, Callable[[], str]] = {
        "versions": _versions,
        "cpu": lambda: f"{host.describe()}, {megabytes(machine.cache_bytes())} of cache",
        "threads": lambda: f"{threads.count()}, on {threads.pool()}",
        "cache": _cache,
        "tuning": lambda: f"records go in {records.directory()}",
        "compiler": _compiler,
        "kernel": _kernel,
        "peers": _peers,
    }
    # A machine may well lack these. One that has them must get the right result.
    optional = {"cuda gpu": _cuda_driver, "cuda cc": _cuda_compiler, "cuda run": _cuda_kernel}
    failed = []
    for title, check in (checks | optional).items():
        try:
            print(f"ok    {title:<10}{check()}", flush=True)
        # Whatever breaks is the diagnosis, and the other checks still help.
        except Exception as error:
            if title in optional and isinstance(error, Unsupported):
                print(f"none  {title:<10}{error}", flush=True)
                continue
            kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
            print(f"FAIL  {title:<10}{kind}{error}", flush=True)
            failed.append(title)
    if failed:
        raise Error(f"these checks failed: {', '.join(failed)}")


def _versions() -> str:
    return ", ".join(f"{name} {version}" for name, version in machine.versions().items())


def _cache() -> str:
    if problem := cache.problem():
        raise Error(f"{problem}; set TE_OPS_CACHE_DIR to a folder that you can write")
    return f"{cache.directory()}: {usage()}"


def _compiler() -> str:
    codegen = _libraries.import_compiler().target.codegen
    return f"LLVM {codegen.llvm_version_major()}, for {codegen.llvm_get_system_cpu()}"


def _kernel(gpu: Gpu | None = None) -> str:
    @op
    def sum_of_squares(x):  # type: ignore[no-untyped-def]
        return topi.sum(x * x, axis=0)

    # Small whole numbers, so that the sums are exact; enough of them to need the threads.
    x = np.random.default_rng(0).integers(0, 8, (1 << 14, 67)).astype(np.float32)
    result = sum_of_squares(gpu.put(x)).cpu().numpy() if gpu else sum_of_squares(x)
    if not np.array_equal(result, (x * x).sum(0)):
        raise Error("a reduction gave a wrong result")
    return "built a reduction, ran it, and got NumPy's result"


def _cuda_driver() -> str:
    major, minor = driver.load().version
    device = driver.present_device() or driver.device(0)
    return f"{device.name()} ({device.arch}), with a driver for CUDA {major}.{minor}"


def _cuda_compiler() -> str:
    device = driver.present_device()
    needs = (device.driver.version[0], device.arch) if device else ()
    return compiler.describe(compiler.find(*needs))


def _cuda_kernel() -> str:
    if not driver.present_device():
        raise Unsupported("there is no GPU to try a kernel on")
    return _kernel(Gpu())


def _peers() -> str:
    found = [name for name, kind in PEERS.items() if kind.installed()]
    hint = "" if len(found) == len(PEERS) else "; te-ops[bench] installs them all"
    return f"{', '.join(found) or 'none'}{hint}"
