"""The `run` command."""

import time
from pathlib import Path
from typing import Annotated

import typer

from te_ops._bench import display, figures, machine, measure, measure_gpu, op_cases
from te_ops._bench.accuracy import Outputs
from te_ops._bench.display import duration, gigabytes, megabytes
from te_ops._bench.gpu import Gpu
from te_ops._bench.roofline import Roofline
from te_ops._cli import array_files, cancellation, flags
from te_ops._cli import inputs as given
from te_ops._cli.request import Request
from te_ops._errors import BadValue, Error
from te_ops._jit.kernel import Kernel
from te_ops._runtime.cpu import host, threads
from te_ops.ops._core.record import as_arrays
from te_ops.ops._core.samples import Case

_Cotangents = Annotated[
    list[str] | None,
    typer.Option(
        "--cotangent",
        metavar="[NAME=]FILE",
        help="With --grad, once for each floating-point output. Default: random ones.",
    ),
]
_Output = Annotated[
    Path | None,
    typer.Option("--output", metavar="FILE", help="Save the outputs in an .npz or .npy file."),
]


def run(
    op: flags.Op,
    shape: flags.Shape = None,
    layout: flags.Layout = None,
    dtype: flags.Dtype = None,
    inputs: flags.Inputs = None,
    attributes: flags.Attributes = None,
    grad: flags.Grad = False,
    target: flags.Target = "cpu",
    cotangents: _Cotangents = None,
    output: _Output = None,
) -> None:
    """Build an op, check it against its reference, and time it."""
    request = Request.of_one(shape, layout, dtype, inputs, attributes, target)
    request.refuse_names()
    if cotangents and not grad:
        raise BadValue("--cotangent needs --grad")
    douts = given.read(cotangents or ())
    if output:
        _check_output(output, [*request.inputs, *douts])
    gpu = Gpu() if request.on_gpu else None
    op_case = request.one(op, grad=grad and not douts)
    if douts:
        op_case = given.with_cotangents(op_case, douts)
    start = time.perf_counter()
    kernel = op_case.compile()
    if gpu:
        gpu.precompile(kernel)
    built = time.perf_counter() - start
    print(op_case.name, op_case.label)
    cpu = f"{host.describe()}, threads: {threads.count()}"
    _line("machine", display.gpu(gpu.describe()) if gpu else cpu)
    _line("build", duration(built))
    if output:
        _save_outputs(output, op_case, kernel, gpu)
    machine.keep_freed_memory()
    result = measure_gpu.measure(op_case, gpu) if gpu else measure.measure(op_case, Roofline())
    ours = result["contenders"][figures.OURS]
    if ours["status"] == "wrong" and not (request.inputs and _cancels(op_case, kernel, gpu)):
        raise Error(f"{op_case.name} differs from its NumPy reference: {ours['detail']}")
    _line("check", "matches the NumPy reference" if op_case.record else "none: it has no reference")
    if not gpu:
        busy = ", while other processes were busy" if figures.disturbed(result) else ""
        _line("time", duration(ours["seconds"]) + busy)
        _print_bandwidth(result, "this machine's measured bandwidth")
    elif gpu.is_emulated:
        _line("time", "none: the device is emulated")
    else:
        launch = duration(ours["host_seconds"])
        _line("time", f"{duration(ours['seconds'])} on the GPU, and {launch} to launch from Python")
        _print_bandwidth(result, "a device-to-device copy")


def _check_output(output: Path, sources: list[given.Given]) -> None:
    array_files.check_destination(output)
    if output.exists() and any(one.path and output.samefile(one.path) for one in sources):
        raise BadValue(f"--output would replace {output}, which is an input")


def _outputs(kernel: Kernel, case: Case, gpu: Gpu | None) -> Outputs:
    return gpu.get(kernel(*map(gpu.put, case.inputs))) if gpu else as_arrays(kernel(*case.inputs))


def _cancels(op_case: op_cases.OpCase, kernel: Kernel, gpu: Gpu | None) -> bool:
    record, case = op_case.record, op_case.make(False)
    return record is not None and cancellation.explains(record, case, _outputs(kernel, case, gpu))


def _save_outputs(path: Path, op_case: op_cases.OpCase, kernel: Kernel, gpu: Gpu | None) -> None:
    names, outputs = kernel._signature.output_names, _outputs(kernel, op_case.make(False), gpu)
    named = {name: array for name, array in zip(names, outputs, strict=True) if array is not None}
    array_files.write(path, named)
    _line("saved", f"{', '.join(named)} in {path}")


def _print_bandwidth(result: figures.Result, roofline_name: str) -> None:
    share = figures.share_of_roofline(result)
    if share is None:
        return
    moved = f"{megabytes(result['bytes_read'])} read, {megabytes(result['bytes_written'])} written"
    _line("speed", f"{gigabytes(figures.bytes_per_second(result))} ({moved})")
    roofline = gigabytes(figures.roofline_bytes_per_second(result))
    caveat = "" if result["exceeds_cache"] else "; the data fits in the cache, so it is no limit"
    _line("roof", f"{share:.0%} of {roofline_name}, {roofline}{caveat}")


def _line(title: str, text: str) -> None:
    print(f"  {title:<9}{text}", flush=True)
