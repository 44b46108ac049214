"""What NVIDIA's compiler makes of every op's benchmark kernel.

Each op is compiled for one of its workloads, chosen so that the ops between them cover all.
TE_OPS_TEST_WORKLOADS=0:48 goes through every workload of every op.
"""

import functools
import operator
import os

import numpy as np
import pytest
from tvm import topi

import te_ops.ops
from te_ops._runtime.cuda import compiler
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload
from te_ops.schedules.cuda.config import CONFIGS
from tests.cuda.conftest import require
from tests.schedules.cuda.harness import Built
from tests.schedules.cuda.machine_code import compile_together, find_nvcc

ARCHS = ("sm_80", "sm_90")
ROUNDS = range(*map(int, os.environ.get("TE_OPS_TEST_WORKLOADS", "0:1").split(":")))
# Smaller arrays are per-channel vectors, or too few bytes for their accesses to matter.
BIG_BYTES = 1 << 19
# A diagonal has no neighbours, and a pad of three channels shifts each row by 12 bytes.
NOT_IN_PACKETS = {"matrix_diag_part", "fused_pad"}
# Its formula has a fused multiply-add, as PyTorch's kernel does.
ASKED_FOR = {("fake_quantize_learnable_grad", "fma.rn.f32")}


@pytest.fixture(autouse=True)
def needs_nvcc():
    require(None if find_nvcc() else "checking machine code needs the CUDA toolkit's nvcc")


def workload(name, turn):
    workloads = RECORDS[name].workloads
    return workloads[(19 * sorted(RECORDS).index(name) + turn) % len(workloads)]


def build(name, its_workload, config=CONFIGS["default"]):
    case = RECORDS[name].case(its_workload, blank=True)
    return Built(RECORDS[name].op, *case.inputs, attributes=case.attributes, config=config)


@functools.lru_cache(maxsize=1)
def catalogue(turn):
    return {name: build(name, workload(name, turn)) for name in RECORDS}


def waste(kernels):
    for kernel in kernels:
        if kernel.spilled_bytes:
            yield "registers are spilled"
        if kernel.uses_local_memory:
            yield "local memory is used"
        if kernel.float_atomics:
            yield "floats are added atomically"


def narrow_accesses(built, kernels):
    """Big inputs, and full-size outputs of as wide a dtype, must move 16 bytes at a time.

    16-bit data may move 8 in planes that only such packets divide.
    """
    arguments, count = built.graph.arguments, len(built.graph.inputs)
    big = {i for i, buffer in enumerate(arguments) if buffer.nbytes >= BIG_BYTES}
    full = max(buffer.size for buffer in arguments)
    narrowest = min((arguments[i].itemsize for i in big if i < count), default=0)
    in_planes = any(spec.shape[2:] == (14, 14) for spec in built.graph.inputs)
    packet = 8 if narrowest == 2 and in_planes else 16
    for launch, kernel in zip(built.launches, kernels, strict=True):
        # A launch of a few blocks only samples the data, as for batch norm's pivot.
        used = big.intersection(launch.buffers) if launch.grid[0] > 16 else set()
        if kernel.accesses("ld", packet) < sum(i < count for i in used):
            yield f"{launch.kernel} lacks {packet}-byte loads"
        outputs = [arguments[i] for i in used if i >= count]
        wanted = sum(b.size >= full and b.itemsize >= narrowest for b in outputs)
        if kernel.accesses("st", packet) < wanted:
            yield f"{launch.kernel} lacks {packet}-byte stores"


@pytest.mark.parametrize(("turn", "arch"), [(turn, arch) for turn in ROUNDS for arch in ARCHS])
def test_every_ops_benchmark_kernel(turn, arch):
    builds = catalogue(turn)
    compiled = compile_together([built.source for built in builds.values()], arch)
    problems = []
    for (name, built), kernels in zip(builds.items(), compiled, strict=True):
        assert len(kernels) == len(built.launches) > 0, name
        found = list(waste(kernels))
        if RECORDS[name].exact:
            used = [i for kernel in kernels for i in kernel.inexact_instructions]
            found += [f"it uses {i}" for i in used if (name, i) not in ASKED_FOR]
        if name not in NOT_IN_PACKETS:
            found += narrow_accesses(built, kernels)
        problems += [f"{name} {workload(name, turn)}: {problem}" for problem in found]
    assert not problems, "\n".join(problems)


def test_the_chosen_workloads_cover_every_size_layout_and_dtype():
    chosen = [workload(name, 0) for name in RECORDS]
    usual = RECORDS["fused_bn_reduce"].workloads
    assert {(w.size, w.layout) for w in usual} <= {(w.size, w.layout) for w in chosen}
    assert {(w.size, w.dtype) for w in usual} <= {(w.size, w.dtype) for w in chosen}


def test_other_configurations_and_dtypes():
    builds = [
        build("fused_batch_norm_grad", Workload((32, 56, 56, 256), layout, "bfloat16"), config)
        for config, layout in zip(list(CONFIGS.values())[1:], ["NHWC", "NCHW"] * 2, strict=True)
    ]
    builds += [
        build("top_k", Workload((128, 1, 1, 50_000), "NHWC", dtype, {"k": 50}))
        for dtype in ("float16", "float64")
    ]
    builds.append(build("fused_pad", Workload((32, 56, 56, 64))))
    for function in (
        lambda x: topi.transpose(x),
        lambda x: topi.nn.softmax(x),
        lambda x: topi.argmax(x, 0),
    ):
        builds.append(Built(function, te_ops.Spec((4096, 1000), "float16")))
    compiled = compile_together([built.source for built in builds], "sm_90")
    for built, kernels in zip(builds, compiled, strict=True):
        assert not [*waste(kernels), *narrow_accesses(built, kernels)], built.explanation


def test_arithmetic_is_exact_under_plain_nvcc_too():
    x = np.ones(1_000, "float32")
    built = Built(lambda a, b: (a * b + a, a / b, topi.rsqrt(a), topi.sum(a * b)), x, x)
    ((*kernels,),) = compile_together([built.source], "sm_80", options=())
    assert kernels and not any(kernel.inexact_instructions for kernel in kernels)


def test_what_no_catalogue_op_needs_compiles_too():
    """With the compiler that a call would use, which is NVRTC where it is installed."""

    def function(*tensors):
        *numbers, flags = tensors
        extremes = [topi.max(x, axis) for x in numbers for axis in (0, 1)]
        quotients = [topi.floor_divide(x * x, x) for x in numbers]
        wide = numbers[0]
        library = topi.sigmoid(wide), topi.erf(wide), topi.cast(wide, "bfloat16")
        scans = (
            topi.scanop(wide, operator.add, 0, "sums", 1),
            topi.cumprod(numbers[1], 1),
            wide.cumsum(),
        )
        return *extremes, *quotients, *library, *scans, topi.any(flags, 1)

    dtypes = ("float64", "int8", "uint16", "int64", "uint64", "bool")
    built = Built(function, *(te_ops.Spec((300, 64), dtype) for dtype in dtypes))
    assert compiler.find().compile(built.source, "sm_80").startswith(b"\x7fELF")


def test_the_checks_see_planted_faults():
    def kernel(body, bounds=""):
        return f'extern "C" __global__ void {bounds} planted(float* x, int* n) {{\n  {body}\n}}\n'

    many = "float v[96];\n#pragma unroll\nfor (int i = 0; i < 96; ++i) v[i] = x[i];\n"
    many += "__syncthreads();\n#pragma unroll\nfor (int i = 0; i < 96; ++i) x[i] = v[95 - i];"
    sources = [
        kernel("float v[64]; for (int i = 0; i < *n; ++i) v[i] = x[i]; x[0] = v[n[1]];"),
        kernel(many, "__launch_bounds__(1024, 2)"),
        kernel("x[0] = x[1] * x[2] + x[3]; x[4] = __fdividef(x[5], x[6]); atomicAdd(x + 7, 1);"),
        kernel("((float4*)x)[0] = ((float4*)x)[1];"),
    ]
    (array,), (spill,), (sloppy,), (wide,) = compile_together(sources, "sm_90", options=())
    assert array.uses_local_memory and spill.spilled_bytes and sloppy.float_atomics
    assert {"div.approx.f32", "fma.rn.f32"} <= set(sloppy.inexact_instructions)
    assert (sloppy.accesses("ld"), sloppy.accesses("st")) == (0, 0)
    assert (wide.accesses("ld"), wide.accesses("st")) == (1, 1)
    assert not list(waste([wide])) and len(set(waste([array, spill, sloppy]))) == 3
