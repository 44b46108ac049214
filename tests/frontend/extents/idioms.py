"""What an op may do with an extent. `x` is float32 of shape (n, 4), and `n` is `x.shape[0]`."""

# The idioms use these imports.
# ruff: noqa: F401

import math

import numpy as np
import tvm_ffi
from tvm import ir, sym, te, tirx, topi
from tvm.topi.cpp import flip as native_flip
from tvm.topi.transform import meshgrid
from tvm.topi.utils import equal_const_int, get_const_int, get_const_tuple

import te_ops
from te_ops import lang


@te_ops.op
def scaled(x, *, by):
    return x * by


@te_ops.op
def times(x, y):
    return x * y


def axis(n):
    return te.reduce_axis((0, n))


def summed(x):
    k = axis(x.shape[0])
    return te.compute((4,), lambda j: te.sum(x[k, j], axis=k))


#: One kernel serves every n.
SYMBOLIC = [
    "topi.cumsum(x, 0, exclusive=True)",
    "x / n",
    "x * (1 / n)",
    "x64 * (1 / n)",
    "x16 * (1 / n)",
    "x64 * (n / (n + 2))",
    "x64 * (n * 0.1)",
    "x + n * 0.1",
    "x64 * (1.0 / (n + 0.3))",
    "x64 * (1 / n).astype('bfloat16')",
    "x * n.astype('bfloat16')",
    "x * lang.const(n, 'bfloat16')",
    "x64 * lang.const(1 / n, 'float32')",
    "x / lang.const(n, x.dtype)",
    "x * (n - 1)",
    "x64 * te.max(n / 3, 0.1)",
    "x64 * (n / (n - 1))",
    "ints * n + n // 2 - n % 3",
    "ints / n",
    "x // n",
    "x * (n >> 1)",
    "x * te.max(n, 3)",
    "x * te.sqrt(n.astype('float32'))",
    "x / math.prod(x.shape)",
    "x / np.prod(x.shape)",
    "x / x.size",
    "x64 / (x.size - 1)",
    "x / lang.const(x.size, 'float32')",
    "x.mean()",
    "x.mean(0)",
    "x.var(0, ddof=1)",
    "x.max(0)",
    "x.reshape(-1)",
    "x.reshape(x.size)",
    "x.reshape(n, -1, 2)",
    "x.reshape(2 * n, 2).T",
    "x[0] + x[-1] + x[n - 1] + x[n // 2]",
    "x[::-1]",
    "x[::2, 1:]",
    "x[n // 2 :]",
    "x[:n, None]",
    "x[:1]",
    "x * 9 < n",
    "ints < n",
    "ints < n / 3",
    "x * 9 < x.size",
    "summed(x)",
    "te.compute((n,), lambda i: x[n - 1 - i, 0])",
    "te.compute((n, n), lambda i, j: te.if_then_else(i <= j, x[i, 0], x[j, 1]))",
    "te.compute((n + 1,), lambda i: te.if_then_else(i < n, x[i, 0], 0.0))",
    "x / axis(n).dom.extent",
    "x if n > 0 else -x",
    "x if n else -x",
    "x if x.shape == x64.shape else -x",
    "x if x.shape[1] == 4 else -x",
    "x if isinstance(n, tirx.IntImm) else -x",
    "x if isinstance(2 * n + 1, tirx.IntImm) else -x",
    "x if isinstance(n, tirx.Var) or ir.is_prim_var(n) else -x",
    "x if ir.is_prim_var(axis(n).dom.extent) else -x",
    "x if n.dtype == 'int64' else -x",
    "x if isinstance(n, int) else -x",
    "x if isinstance(x.size, int) else -x",
    "x * max(n, 0)",
    "times(x, n)",
    "lang.switch(x[0, 0] > 0, x, -x)",
    "lang.logsumexp(x, 0)",
    "topi.broadcast_to(x[:1], (n, n, 4))",
    "topi.concatenate([x, x[:1], x])",
    "topi.full((n, 2), 'float32', n)",
    "topi.arange(n, dtype='int32')",
    "topi.strided_slice(x, [0, -3], [n, 9])",
    "topi.split(x, 2, 1)",
    "topi.squeeze(x[:, None], 1)",
    "topi.nn.dense(x, x)",
]
#: The kernel for 7 serves those n that are given beside it.
CONDITIONED = {
    "x if n == 4 else -x": "n != 4",
    "x if n != 4 else -x": "n != 4",
    "x if n > 4 else -x": "n > 4",
    "x if n < 40 else -x": "n < 40",
    "x if n % 2 else -x": "n % 2",
    "x if 4 in x.shape[:1] else -x": "n != 4",
    "x if n in (1, 2) else -x": "n > 2",
    "x if x.shape == (3, 4) else -x": "n != 3",
    "x if tuple(x.shape) == (3, 4) else -x": "n != 3",
    "x if x.size == 12 else -x": "n != 3",
    "x if x.size > 12 else -x": "n > 3",
    "x if np.shape(x) == (3, 4) else -x": "n != 3",
    "x if axis(n).dom.extent == 4 else -x": "n != 4",
    "x if (x + x).op.axis[0].dom.extent > 4 else -x": "n > 4",
    "x * x.shape.count(4)": "n != 4",
    "x * min(n, 9)": "n <= 9",
    "x * max(n, 3)": "n >= 3",
    "x * n**2": "n < 2**31",
    "x * n**-0.5": "n <= 2**23",
    "x / (4 * n) ** 0.5": "n <= 2**21",
    "x[1:] - x[:-1]": "n > 1",
    "x[:3]": "n >= 3",
    "x[-2]": "n >= 2",
    "x16 / n": "n <= 65504",
    "x16 * 9 < n": "n <= 65504",
    "x16 / lang.const(n, 'float16')": "n <= 65504",
    "ints + lang.const(n, 'int8')": "n <= 127",
    "x * n.astype('int32')": "n < 2**31",
    "x.reshape(-1, 28)": "n % 7 == 0",
    "topi.squeeze(x)": "n > 1",
}
#: The kernel for 7 serves no other n.
FIXED = [
    "x if n == 7 else -x",
    "x if x.shape == (7, 4) else -x",
    "x if x.size == 28 else -x",
    "x if n / 2 > 3 else -x",
    "x if n > 2.5 else -x",
    "x if n & 1 else -x",
    "x if n in {3, 4} else -x",
    "x if x.size in {12, 16} else -x",
    "x if isinstance(n / 2, tirx.FloatImm) else -x",
    "x * {7: 2}.get(n, 3)",
    "x * {(7, 4): 2}.get(x.shape, 3)",
    "x if tvm_ffi.structural_equal(n, tirx.IntImm('int64', 3)) else -x",
    "x if sym.Analyzer().can_prove_equal(n, 3) else -x",
    "x * float(np.sqrt(x.size))",
    "x * len([0] * n)",
    "x * int(n)",
    "x * float(n)",
    "x * n.value",
    "x * (n + 1).value",
    "x * (n / 2).value",
    "x * n.astype('float32').value",
    "x * getattr(n, 'value', 1)",
    "x * int(axis(n).dom.extent)",
    "x * len(x)",
    "sum(row for row in x)",
    "sum(x[i] for i in range(n))",
    "x * [1, 2, 3, 4, 5, 6, 7, 8][n]",
    "x if n.same_as(x64.shape[0]) else -x",
    "x if hasattr(axis(n).dom.extent, 'name') else -x",
    "x * len(repr(x))",
    "x * len(f'{x}')",
    "x * len(str(n))",
    "x * len(f'{n}')",
    "x * len(f'{x.shape}')",
    "x * len(f'{x.size}')",
    "x / math.sqrt(n)",
    "x64 * n**-0.5",
    "x64 * te.max(n**0.5, 0.1)",
    "x * n**-0.25",
    "x * (n**-0.5).value",
    "x**n",
    "x ** (1 / n)",
    "x64 * (0.1 * x.size)",
    "x64 * (1 / x.size)",
    "x * x.size.bit_length()",
    "ints * x.size",
    "te.compute((x.size,), lambda i: i)",
    "times(ints, x.size) + times(x, int(n))",
    "x * float(np.sqrt(np.float64(n)))",
    "x * int(np.array(x.shape, 'int64')[0])",
    "x * get_const_int(n)",
    "x * get_const_tuple(x.shape)[0]",
    "x if equal_const_int(n, 3) else -x",
    "scaled(ints, by=n)",
    "scaled(ints, by=x.size)",
    "topi.shape(x)",
    "te.compute((4,), lambda j: tirx.popcount(n + j))",
    "topi.eye(n)",
    "topi.sort(x, 0)",
    "topi.clip(ints, 0, n / 7)",
    "topi.split(x, [2], 0)",
    "meshgrid([x[:, 0], x[0]], 'ij')",
    "native_flip(x, 0)",
    "topi.cpp.squeeze(x, None)",
]


def results(sources, x, x16, x64, ints):
    names = {**globals(), **locals(), "n": x.shape[0]}
    found = [eval(source, names) for source in sources]
    return [y for result in found for y in ([result] if hasattr(result, "dtype") else result)]


def op_of(*sources):
    return te_ops.op(lambda x, x16, x64, ints: results(sources, x, x16, x64, ints))


DTYPES = ("float32", "float16", "float64", "int8")
SPECS = [te_ops.Spec(("n", 4), dtype) for dtype in DTYPES]
