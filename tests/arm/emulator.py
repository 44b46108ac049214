"""Runs kernels on AArch64, through te-ops' own runtime, in a Python under QEMU.

They are compiled here: emulated, the compiler is some twenty times slower.
"""

import atexit
import contextlib
import ctypes
import os
import pickle
import subprocess
from pathlib import Path
from unittest import mock

from te_ops._jit import memory_cache
from te_ops._runtime import artifact
from te_ops._runtime.cpu import device, loader
from te_ops._runtime.devices import parse_target
from te_ops._spec import byte_size
from tests.arm import guest

TRIPLE = "aarch64-linux-gnu"
THREADS = 3
#: LLVM's name for each CPU, and QEMU's for one with its instructions.
CPUS = {
    "generic": "cortex-a53",  # Armv8.0: no arithmetic in 16 bits
    "neoverse-n1": "neoverse-n1",  # Graviton2, Ampere Altra
    "neoverse-v1": "max,sve256=on",  # Graviton3: 256-bit SVE. QEMU's V1 does not list bf16.
    "neoverse-v2": "neoverse-n2",  # Grace, Graviton4: 128-bit SVE2
}

_ROOT = Path(__file__).parents[2]
_guests = {}


def missing():
    if not os.environ.get("TE_OPS_TEST_ARM"):
        return "needs an emulated AArch64: run `.ci/arm FOLDER`, and set TE_OPS_TEST_ARM=FOLDER"


def target(cpu):
    return {"kind": "llvm", "mtriple": TRIPLE, "mcpu": cpu}


def call(cpu, function, *arguments):
    """`function(*arguments)` on that CPU. A crash is a failure, and the next call starts afresh."""
    process = _guests.pop(cpu, None) or _start(cpu)
    try:
        pickle.dump((function, arguments), process.stdin)
        process.stdin.flush()
        result, error = pickle.load(process.stdout)
    except (EOFError, BrokenPipeError):
        process.communicate()
        raise AssertionError(f"the process on {cpu} ended with {process.returncode}") from None
    _guests[cpu] = process
    if error:
        raise error
    return result


def _start(cpu):
    assert not missing(), missing()
    python = Path(os.environ["TE_OPS_TEST_ARM"], "python").absolute()
    settings = {"QEMU_CPU": CPUS[cpu], "TE_OPS_NUM_THREADS": str(THREADS), "PYTHONPATH": str(_ROOT)}
    return subprocess.Popen(
        [python, "-c", "from tests.arm import guest; guest.serve()"],
        env=os.environ | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


@atexit.register
def _stop():
    for process in _guests.values():
        process.communicate()


@contextlib.contextmanager
def running_on(cpu):
    """Meanwhile ops compile for that CPU, and kernels run there, on copies of their arrays."""
    memory_cache.forget_all()  # An earlier call's fast path would run this machine's code.
    with (
        mock.patch.object(device, "HOST", parse_target(target(cpu))),
        mock.patch.object(loader, "link", lambda built: _link(cpu, built)),
        mock.patch.object(device, "fast_path", lambda *arguments: None),
    ):
        yield


def _link(cpu, built):
    encoded = artifact.encode(built)
    count = sum(map(bool, built.signature.inputs))
    specs = [*filter(None, built.signature.inputs + built.signature.outputs)]

    def run_addresses(*addresses):
        arrays = [*zip(specs, addresses, strict=True)]
        inputs = [((s, at), ctypes.string_at(at, byte_size(s))) for s, at in arrays[:count]]
        contents = call(cpu, guest.run, encoded, inputs, arrays[count:])
        for address, content in zip(addresses[count:], contents, strict=True):
            ctypes.memmove(address, content, len(content))

    return loader.Entries(run_addresses, None, None)
