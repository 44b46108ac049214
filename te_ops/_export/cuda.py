"""The C files of a CUDA kernel: its cubins, and its launches as calls to the driver."""

import itertools
from collections.abc import Iterator

from te_ops._export.interface import Interface, Parameter, indented
from te_ops._runtime.artifact import Artifact, Family
from te_ops._runtime.cuda import binary, compiler
from te_ops._runtime.cuda.program import WORKSPACE_ALIGNMENT, Program
from te_ops._spec import Spec
from te_ops._symbolic.size import Size

_BYTES_PER_LINE = 24


def files(family: Family, name: str) -> dict[str, bytes]:
    programs, arch = (
        [*map(binary.program, family.variants)],
        binary.architecture(family.variants[0]),
    )
    alignments = [max(each) for each in zip(*(p.alignments for p in programs), strict=True)]
    function = Interface(family, name, alignments)
    rooms = tuple(Spec([program.workspace_layout()[1]], "uint8") for program in programs)
    known = None if function.extents else rooms[0]
    function.arrays.append(Parameter("workspace", known, rooms, True, WORKSPACE_ALIGNMENT))
    macros = check_room = ""
    if known:
        macros = f"#define TE_OPS_{name}_WORKSPACE_BYTES {known.shape[0]}u\n"
    else:
        # Smaller extents may need more of it, so a caller could easily bring too little.
        function.more.append(("int64_t workspace_bytes", "at least workspace_shape[0]"))
        needed = f"choice.bytes[{len(function.arrays) - 1}]"
        check_room = function.refusal(f"workspace_bytes < {needed}", "workspace is too small")
    function.more.append(("void *stream", "a cudaStream_t or CUstream of the current device"))

    # A fixed kernel's only cubin has no number.
    cubins = [f"cubin{number or ''}" for number in range(len(programs))]
    variants = [*zip(cubins, family.variants, programs, strict=True)]
    firsts = itertools.accumulate((len(program.launches) for program in programs), initial=0)
    return {
        "h": function.header(
            f"For {arch}, on device memory. Compile {name}.c with cuda.h, and link -lcuda", macros
        ),
        "c": function.definition(
            "cuda.c.in",
            (_launches(function, *one) for one in zip(programs, firsts, strict=False)),
            arch=arch,
            room=indented([check_room]),
            cubins="\n".join(_cubin(c, variant) for c, variant, p in variants if p.launches),
            kernels=indented(
                f'{{{cubin}, "{launch.kernel}"}},'
                for cubin, _, program in variants
                for launch in program.launches
            ),
        ),
    }


def _cubin(name: str, variant: Artifact) -> str:
    # A kernel is saved without a cubin where there is no compiler. This then says what to install.
    arch = binary.architecture(variant)
    content = binary.cubin(variant) or compiler.compile_cubin(variant.source(), arch)
    lines = (
        "".join(f"{byte}," for byte in content[start : start + _BYTES_PER_LINE])
        for start in range(0, len(content), _BYTES_PER_LINE)
    )
    return f"static _Alignas(16) const unsigned char {name}[] = {{\n{indented(lines)}\n}};"


def _launches(function: Interface, program: Program, first: int) -> Iterator[str]:
    """`first` is the number of its first launch among those of all the variants."""
    if not program.launches:
        return
    # Every size is checked before the first launch, so that a call that is refused writes nothing.
    grids = dict.fromkeys(n for launch in program.launches for n in launch.grid)
    passed = dict.fromkeys(n for launch in program.launches for n in launch.sizes)
    sizes = {n: f"size{i}" for i, n in enumerate(grids | passed) if n in passed or type(n) is Size}
    for size, own in sizes.items():
        yield f"int64_t {own} = {function.expression(size)};"
        limit = f"{own} < 0 || {own} > INT32_MAX" if size in grids else f"{own} == UNDEFINED"
        yield function.refusal(limit, "the extents are too large for a launch")

    buffers = [f"(uintptr_t){array.name}" for array in function.arrays[:-1]]
    for offset in map(function.expression, program.workspace_layout()[0]):
        buffers.append(f"(uintptr_t)workspace + (uintptr_t){offset}")
    yield f"CUdeviceptr buffers[] = {{{', '.join(buffers)}}};"
    for number, launch in enumerate(program.launches, first):
        # No pointer to a number is null here, so the values that follow them are not read.
        pointers = "".join(f"&buffers[{i}], " for i in (*launch.buffers, *launch.numbers))
        pointers += "".join(f"&{sizes[size]}, " for size in launch.sizes)
        grid = [f"(unsigned){sizes[n]}" if n in sizes else str(n) for n in launch.grid]
        shape = ", ".join([*grid, *map(str, launch.block)])
        yield f"void *step{number}[] = {{{pointers}NULL}};"
        yield f"if ({grid[0]})"
        yield f"  TRY(cuLaunchKernel(functions[{number}], {shape}, 0, stream, step{number}, NULL));"
