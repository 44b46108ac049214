"""The emulated device runs sound kernels, and catches each kind of bug that is planted in one."""

import re

import numpy as np
import pytest

from te_ops import Error, op
from te_ops._runtime.arrays import address
from te_ops._runtime.cuda.launcher import Launcher
from te_ops._runtime.cuda.program import Launch, Program
from te_ops._spec import Spec
from te_ops.lang import topi
from tests.cuda import emulator
from tests.cuda.emulator import build, memory
from tests.runtime.small_ops import ramp

pytestmark = pytest.mark.usefixtures("needs_emulator")

# Each kernel runs as 2 blocks of 64 threads: `t` in its block, `i` in the grid. x and y hold 128.
X = np.arange(128, dtype=np.float32)
T = np.arange(128) % 64
SHARED = "__shared__ float s[64];"
FILLED = f"{SHARED} s[t] = x[i];"

SOUND = {
    "copy": ("y[i] = x[i];", X),
    "vectors": ("if (i < 32) ((float4*)y)[i] = ((const float4*)x)[i];", X),
    "vector_from_a_call": ("if (i < 32) ((float4*)y)[i] = twice(((const float4*)x)[i]);", 2 * X),
    "adjacent_bytes": (
        "for (int k = 0; k < 4; k++) ((char*)y)[k * 128 + i] = ((const char*)x)[k * 128 + i];",
        X,
    ),
    "barrier": (f"{FILLED} __syncthreads(); y[i] = s[63 - t];", X - T + 63 - T),
    "reuse_after_barrier": (
        f"{FILLED} __syncthreads(); float v = s[0]; __syncthreads(); s[t] = v; y[i] = s[t];",
        X - T,
    ),
    "warp_barrier": (
        f"{FILLED} __syncwarp(); float v = s[t & 32]; __syncwarp(); s[t] = v; y[i] = s[t];",
        X - T % 32,
    ),
    "shuffle_xor": (
        "float v = x[i]; for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d); y[i] = v;",
        X.reshape(4, 32).sum(1).repeat(32),
    ),
    "shuffle_down": ("y[i] = __shfl_down_sync(~0u, x[i], 3, 8);", np.where(T % 8 < 5, X + 3, X)),
    "shuffle_up": ("y[i] = __shfl_up_sync(~0u, x[i], 1);", np.where(T % 32, X - 1, X)),
    "shuffle_double": ("y[i] = __shfl_sync(~0u, double(x[i]), 5, 16);", X - T % 16 + 5),
    "half_warps": ("y[i] = __shfl_sync(0xffffu << (t & 16), x[i], 0, 16);", X - T % 16),
    "absent_lane_is_nan": (
        "y[i] = 0; if (t % 32 == 0) y[i] = __shfl_down_sync(1, x[i], 1);",
        np.where(T % 32, 0, np.nan),
    ),
    "ballot": ("y[i] = __popc(__ballot_sync(~0u, i < 40));", np.repeat([32, 8, 0, 0], 32)),
    "block_vote": ("y[i] = __syncthreads_or(i == 100);", X >= 64),
    "atomics": (
        "__shared__ int n; if (t == 0) n = 0; __syncthreads();\n"
        "atomicAdd(&n, 2); __syncthreads(); y[i] = n;",
        np.full(128, 128),
    ),
}

PLANTED = {
    "read_past_the_end": ("y[i] = x[i + 1];", "out of bounds: 4-byte read at byte 512 of 512"),
    "write_before_the_start": ("y[i - 1] = 0;", "out of bounds: 4-byte write at byte -4"),
    "wild_pointer": ("y[i] = *(const float*)64;", "out of bounds: 4-byte read far from"),
    "vector_past_the_end": (
        "if (i <= 32) ((float4*)y)[i] = make_float4(0, 0, 0, 0);",
        "out of bounds: 16-byte write",
    ),
    "vector_argument_past_the_end": (
        "y[i] = twice(((const float4*)x)[i]).x;",
        "out of bounds: 16-byte read",
    ),
    "shared_overrun": (f"{SHARED} float* p = s; p[t + 1] = 0;", "out of bounds: .* in shared s"),
    "local_overrun": ("float a[4] = {}; y[i] = a[t % 5];", "out of bounds: an index"),
    "misaligned_load": ("float4 v = *(const float4*)(x + 1); y[i] = v.x;", "misaligned: 16-byte r"),
    "misaligned_store": ("*(float2*)(y + 1) = make_float2(0, 0);", "misaligned: 8-byte write"),
    "shared_without_alignas": (f"{SHARED} *(float4*)s = make_float4(0, 0, 0, 0);", "misaligned"),
    "uninitialised_global": ("y[i] += x[i];", "uninitialised: .* global"),
    "uninitialised_shared": (f"{SHARED} y[i] = s[t];", "uninitialised: .* shared s"),
    "shared_of_another_block": (
        f"{SHARED} if (i < 64) s[t] = 0; y[i] = s[t];",
        r"uninitialised: .* block \(1, 0, 0\)",
    ),
    "no_barrier_after_write": (f"{FILLED} y[i] = s[0];", "race with another thread's write"),
    "no_barrier_after_read": (
        f"{FILLED} __syncthreads(); y[i] = s[63]; s[t] = 0;",
        r"race with another thread's read: .* thread \(63, 0, 0\)",
    ),
    "warp_in_lockstep": (f"{FILLED} y[i] = s[t & 32];", "race"),
    "shuffle_as_a_barrier": (f"{FILLED} __shfl_sync(~0u, 0, 0); y[i] = s[t ^ 1];", "race"),
    "warp_barrier_across_warps": (f"{FILLED} __syncwarp(); y[i] = s[t % 32];", "race"),
    "warp_barrier_of_other_lanes": (
        f"{FILLED} __syncwarp(0xffffu << (t & 16)); y[i] = s[t & 32];",
        "race",
    ),
    "blocks_write_one_place": ("y[t] = 0;", r"race with another thread's write: .* block \(1,"),
    "block_reads_another": ("y[i] = 0; __syncthreads(); float v = y[t];", "race"),
    "block_overwrites_what_another_read": (
        "float v = x[0]; __syncthreads(); if (i == 127) *(float*)x = v;",
        "race with another thread's read",
    ),
    "read_during_atomics": (
        "__shared__ int n; if (t == 0) n = 0; __syncthreads(); atomicAdd(&n, 1); y[i] = n;",
        "race",
    ),
    "barrier_under_a_condition": ("if (t < 32) __syncthreads();", "divergent barrier"),
    "return_before_a_barrier": ("if (t == 0) return; __syncthreads();", "divergent barrier"),
    "two_barriers": ("if (t < 32) __syncthreads();\nelse __syncthreads();", "divergent barrier"),
    "shuffle_under_a_condition": (
        "if (t < 16) __shfl_sync(~0u, 0, 0);\n__syncthreads();",
        "divergent warp: lanes in the mask",
    ),
    "lane_outside_its_mask": ("__shfl_sync(1, 0, 0);", "divergent warp: .* omits"),
    "index_overflow": ("y[i] = x[i * 100000000 / 100000000 + i * 100000000 % 2];", "undefined"),
    "division_by_zero": ("y[i] = 1 / t;", "undefined: an integer division"),
    "trap": ("if (i == 70) __trap();", r"trap .* block \(1, 0, 0\), thread \(6, 0, 0\) of trap"),
}

TWICE = """
__device__ float4 twice(float4 v) { return make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w); }
"""


def kernel(name, body):
    return f"""
extern "C" __global__ void __launch_bounds__(64) {name}(const float* x, float* y) {{
  int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  {body}
}}"""


SOURCE = TWICE + "".join(kernel(name, body) for name, (body, _) in (SOUND | PLANTED).items())


def program(*names, grid=(2, 1, 1), block=(64, 1, 1)):
    return Program(tuple(Launch(name, grid, block, (0, 1)) for name in names), (16, 16), ())


def run(*names, source=SOURCE, **sizes):
    return emulator.run(source, program(*names, **sizes), [X], [Spec((128,), "float32")])[0]


@pytest.mark.parametrize("name", SOUND)
def test_runs_a_sound_kernel(name):
    np.testing.assert_array_equal(run(name), SOUND[name][1])


@pytest.mark.parametrize("name", PLANTED)
def test_catches_a_planted_bug_and_recovers(name):
    with pytest.raises(emulator.Fault, match=PLANTED[name][1]):
        run(name)
    np.testing.assert_array_equal(run("barrier"), SOUND["barrier"][1])


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"__syncthreads\(\);", "", "race|uninitialised"),
        (
            r"__syncthreads\(\);",
            "if (threadIdx.x == 1) return; __syncthreads();",
            "divergent barrier",
        ),
        (r"\(int\)blockIdx\.x", "0", "race"),
        (r"\(int\)blockIdx\.x", "(int)blockIdx.x + 1", "out of bounds"),
        (r"(?<!\* )\bx_p\b", "(x_p + 1)", "misaligned"),
    ],
)
def test_catches_a_bug_planted_in_an_emitted_kernel(pattern, replacement, message):
    x = ramp(1024, 64)
    built = op(lambda x: topi.sum(x, axis=0)).compile(x, target="cuda:sm_90")._executable
    source, arguments = built.artifact.source(), (built.program, [x], built.signature.outputs)
    np.testing.assert_array_equal(emulator.run(source, *arguments)[0], x.sum(0))
    with pytest.raises(emulator.Fault, match=message):
        emulator.run(re.sub(pattern, replacement, source), *arguments)


def test_launches_are_ordered():
    np.testing.assert_array_equal(run("barrier", "copy", "uninitialised_global"), 2 * X)


def test_catches_an_output_that_is_not_all_written():
    with pytest.raises(emulator.Fault, match="output 0 was never written"):
        run("copy", grid=(1, 1, 1))


@pytest.mark.parametrize(
    "sizes", [{"grid": (1, 0, 1)}, {"grid": (1, 65536, 1)}, {"block": (65, 1, 1)}], ids=str
)
def test_refuses_a_launch_that_a_gpu_would(sizes):
    with pytest.raises(emulator.Fault, match="invalid launch configuration"):
        run("copy", **sizes)


def test_catches_memory_that_is_freed_or_on_another_device():
    launch = Launcher(emulator.device(), build.compile_image(SOURCE, "sm_90"), program("copy"))
    y, elsewhere = memory.allocate(512), memory.allocate(512, device=1)
    with pytest.raises(Error, match="on another device"):
        launch(0, 0, address(elsewhere), address(y))
    with pytest.raises(Error, match="out of bounds"):
        launch(0, 0, address(memory.allocate(512)), address(y))


def test_an_uninitialised_local_spoils_the_result():
    source = kernel("local", "float sum; sum += x[i]; y[i] = sum;")
    assert (run("local", source=source) < -1e30).all()


def test_floating_point_atomics_do_not_compile():
    with pytest.raises(build.CompileError, match="atomicAdd"):
        run("atomic", source=kernel("atomic", "atomicAdd(y, x[i]);"))
