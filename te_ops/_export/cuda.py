"""The C files of a CUDA kernel: its cubin, and its launches as calls to the driver."""

from collections.abc import Iterator, Sequence

from te_ops._export import interface
from te_ops._runtime.artifact import Artifact
from te_ops._runtime.cuda import binary, compiler
from te_ops._runtime.cuda.program import WORKSPACE_ALIGNMENT, Program
from te_ops._spec import Spec

_BYTES_PER_LINE = 24


def files(saved: Artifact, name: str) -> dict[str, bytes]:
    program, arch = binary.program(saved), binary.architecture(saved)
    # A kernel is saved without a cubin where there is no compiler. This then says what to install.
    cubin = binary.cubin(saved) or compiler.compile_cubin(saved.source(), arch)
    offsets, total = program.workspace_layout()
    arrays = interface.parameters(saved, program.alignments)
    buffers = [f"(uintptr_t){array.name}" for array in arrays]
    buffers += [f"(uintptr_t)workspace + {offset}u" for offset in offsets]
    room = Spec((total,), "uint8")
    arrays.append(interface.Parameter("workspace", room, True, WORKSPACE_ALIGNMENT))
    listed = [(array.declaration(), array.remark()) for array in arrays]
    return {
        "h": interface.header(
            saved,
            name,
            [*listed, ("void *stream", "a cudaStream_t or CUstream of the current device")],
            needs=f"For {arch}, on device memory. Compile {name}.c with cuda.h, and link -lcuda",
            macros=f"#define TE_OPS_{name}_WORKSPACE_BYTES {total}u\n",
        ),
        "c": interface.definition(
            "cuda.c.in",
            name,
            arrays,
            arch=arch,
            cubin=interface.indented(_byte_lines(cubin)),
            kernels="".join(f'"{launch.kernel}", ' for launch in program.launches),
            launches=interface.indented(_launches(program, buffers)),
        ),
    }


def _byte_lines(content: bytes) -> Iterator[str]:
    for start in range(0, len(content), _BYTES_PER_LINE):
        yield "".join(f"{byte}," for byte in content[start : start + _BYTES_PER_LINE])


def _launches(program: Program, buffers: Sequence[str]) -> Iterator[str]:
    yield f"CUdeviceptr buffers[] = {{{', '.join(buffers)}}};"
    if not program.launches:
        yield "(void)buffers, (void)stream;"
    for number, launch in enumerate(program.launches):
        pointers = "".join(f"&buffers[{i}], " for i in launch.buffers)
        # No pointer is null here, so these values are not read.
        pointers += "".join(f"&buffers[{i}], " for i in launch.numbers)
        sizes = ", ".join(map(str, (*launch.grid, *launch.block)))
        yield f"void *step{number}[] = {{{pointers}NULL}};"
        yield f"TRY(cuLaunchKernel(functions[{number}], {sizes}, 0, stream, step{number}, NULL));"
