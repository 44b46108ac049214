"""Runs the catalogue's kernels on this machine's GPU under each of compute-sanitizer's tools.

    python -m tests.cuda.sanitize [OP...]

Python is slow under those tools, so the kernels are built first, and one small process then
launches them all. Each array is an allocation of its own, and outputs are left uninitialised.
"""

import multiprocessing
import pickle
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from te_ops._runtime.cuda import compiler, driver
from te_ops._spec import byte_size
from te_ops._tuning.devices import Gpu
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload
from tests.cuda import emulator

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
#: Odd sizes, whole packets, and one that is large enough for reductions in parts.
WORKLOADS = [
    Workload((3, 13, 11, 37), "NHWC", "float32"),
    Workload((5, 14, 14, 6), "NCHW", "float16"),
    Workload((8, 28, 28, 72), "NHWC", "bfloat16"),
]


def build(name, workload):
    """The cubin, the program, and the content of each input or the size of each other buffer."""
    record, device = RECORDS[name], driver.device(0)
    case = record.case(workload)
    op = record.op.bind(**case.attributes)
    executable = op.compile(*case.inputs, target=f"cuda:{device.arch}")._executable
    cubin = compiler.compile_cubin(executable.artifact.source(), device.arch)
    given = op._read(op._definition.complete_tensors(case.inputs))
    buffers = [np.frombuffer(a.view.transpose(a.spec.order).tobytes(), "u1") for a in given if a]
    buffers += [byte_size(spec) for spec in executable.signature.outputs if spec]
    return cubin, executable.program, [*buffers, *executable.program.workspaces]


def launch_all(path):
    gpu = Gpu(0)
    with open(path, "rb") as file:
        kernels = pickle.load(file)
    for cubin, program, buffers in kernels:
        memory = [gpu.allocate(b if isinstance(b, int) else b.size) for b in buffers]
        for allocation, content in zip(memory, buffers, strict=True):
            if not isinstance(content, int):
                gpu.write(allocation, content)
        emulator.launch(driver.device(0), cubin, program, [m.address for m in memory])
        gpu.read(memory[0])  # waits
    print(f"launched {len(kernels)} kernels")


def reports(tool, kernels):
    """Whether the tool finds anything, or cannot run."""
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump(kernels, file)
        file.flush()
        code = "import sys; from tests.cuda.sanitize import launch_all; launch_all(sys.argv[1])"
        checker = "compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--print-limit=3"
        print(f"{tool}:", flush=True)
        return subprocess.run([*checker, sys.executable, "-c", code, file.name]).returncode != 0


def main(names):
    cases = [(name, workload) for name in names for workload in WORKLOADS]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        kernels = list(pool.map(build, *zip(*cases, strict=True)))
        cubin, program, (x, size) = pool.submit(build, "relu", WORKLOADS[0]).result()
    failed = [tool for tool in TOOLS if reports(tool, kernels)]
    print("With an output that is too short, on purpose:")
    if not reports("memcheck", [(cubin, program, [x, size - 4])]):
        failed.append("memcheck missed the planted fault")
    print(f"failed: {', '.join(failed)}" if failed else "no tool found a fault in the kernels")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or RECORDS))
