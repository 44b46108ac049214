"""Every kind of array gives NumPy's result. Each call is made twice, to try the fast path."""

import importlib.util
import itertools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.fx.experimental.proxy_tensor import make_fx

import te_ops
from te_ops import _libraries
from te_ops._spec import ITEMSIZE, numpy_dtype
from te_ops.lang import te, topi
from tests import torchscript
from tests.runtime.small_ops import add, ramp, reverse, summarise

X = ramp(4, 6)
REPEATS = range(2)


def shifted(array, offset):
    """A copy whose data starts `offset` bytes after a 64-byte boundary."""
    memory = np.empty(array.nbytes + 128, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + offset)
    copy[...] = array
    return copy


class Foreign:
    """Has DLPack and nothing else."""

    def __init__(self, array, device=(1, 0)):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: device


@pytest.mark.parametrize("dtype", ITEMSIZE)
def test_dtypes(dtype):
    x = ramp(4, 6, dtype=numpy_dtype(dtype))
    t = torch.from_numpy(X).to(getattr(torch, dtype))
    for _ in REPEATS:
        assert_array_equal(reverse(x), x[::-1], strict=True)
        assert reverse(t).dtype == t.dtype
        assert reverse(t).tolist() == t.tolist()[::-1]


VIEWS = {
    "fortran": np.asfortranarray(X),
    "stepped": ramp(8, 12)[::2, ::2],
    "padded rows": ramp(4, 9)[:, :6],
    "negative": X[::-1, ::-1],
    "broadcast": np.broadcast_to(X[0], X.shape),
    "read-only": np.frombuffer(X.tobytes(), X.dtype).reshape(X.shape),
    "byte-swapped": X.astype(">f4"),
    "element-aligned": shifted(X, 4),
    "misaligned": shifted(X, 1),
    "subclass": X.view(np.recarray),
}


@pytest.mark.parametrize("name", VIEWS)
def test_numpy_views(name):
    view = VIEWS[name]
    for _ in REPEATS:
        assert_array_equal(add(X, X), 2 * X)  # leaves a fast path that must not take the view
        assert_array_equal(add(X, view), X + view)
        assert_array_equal(add(view, X), X + view)


def test_torch_views():
    t = torch.from_numpy(X)
    big = torch.from_numpy(ramp(8, 12))
    for view in [
        t.T.contiguous().T,
        big[::2, ::2],
        big[1:5, 1:7],
        t[0].expand(4, 6),
        t._neg_view(),
    ]:
        for _ in REPEATS:
            assert torch.equal(add(t, t), t + t)
            assert torch.equal(add(t, view), t + view)


def test_outputs_take_the_order_of_the_input():
    t = torch.from_numpy(ramp(2, 3, 4, 5)).contiguous(memory_format=torch.channels_last)
    for _ in REPEATS:
        assert reverse(t).stride() == t.stride()
        assert torch.equal(reverse(t), t.flip(0))
        assert reverse(t.numpy()).strides == t.numpy().strides


def test_dense_arrays_are_not_copied():
    total = te_ops.op(lambda x: topi.sum(x))
    x = shifted(np.ones((64, 64, 64), np.float32), 4).transpose(1, 2, 0)
    x.flags.writeable = False
    total.compile(x)(x)
    tracemalloc.start()
    results = [total(x), total(x), total(Foreign(x))]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert results == [x.size] * 3
    assert peak < x.nbytes / 4


def test_large_outputs_are_aligned():
    x = np.asfortranarray(ramp(1100, 1000))
    for _ in REPEATS:
        y = reverse(x)
        assert y.ctypes.data % 64 == 0
        assert y.flags.f_contiguous
        assert_array_equal(y, x[::-1])
        assert_array_equal(reverse(torch.from_numpy(x)).numpy(), x[::-1])


def test_zero_d_and_empty():
    for _, convert in itertools.product(REPEATS, (np.asarray, torch.from_numpy)):
        two = convert(np.array(2, np.float32))
        assert add(two, two).shape == ()
        assert add(two, two) == 4
        result = summarise(convert(np.zeros((0, 3), np.float32)))
        assert result.shifted.shape == (0, 3)
        assert result.total.tolist() == [0, 0, 0]


def test_numbers():
    last = te_ops.op(lambda x, number: number)
    cases = [
        (X, 0.1, np.float32),
        (X.astype(np.float64), 0.1, np.float64),
        (X, np.float64(0.1), np.float64),
        (X, 2**40, np.int64),
        (X, 7, np.int32),
        (X, True, np.bool_),
    ]
    for x, number, dtype in cases * 2:
        assert_array_equal(last(x, number), np.array(number, dtype), strict=True)
    for number in (1.0, 2.0, np.float32(3), np.float32(4)):
        assert add(torch.ones(4, 6), number)[0, 0] == 1 + number


def test_other_dlpack_arrays():
    assert_array_equal(add(Foreign(X), X), 2 * X)
    halves = torch.from_numpy(ramp(5, 6)).bfloat16()[1:]
    result = reverse(_libraries.import_ffi().from_dlpack(halves))
    assert_array_equal(result, ramp(5, 6, dtype=ml_dtypes.bfloat16)[:0:-1], strict=True)
    assert torch.equal(add(X, torch.from_numpy(X)), torch.from_numpy(2 * X))


def test_jax_arrays_come_back_as_jax_arrays(python):
    # JAX's threads would make every later fork in this process warn.
    if not importlib.util.find_spec("jax"):
        pytest.skip("needs JAX")
    code = """
        import jax, jax.numpy as jnp
        from tests.runtime.small_ops import reverse
        for dtype in (jnp.float32, jnp.bfloat16):
            y = reverse(jnp.arange(24, dtype=dtype).reshape(4, 6))
            print(isinstance(y, jax.Array), y.dtype, y[0, 0])
    """
    assert python(code).splitlines() == ["True float32 18.0", "True bfloat16 18"]


def test_more_than_two_to_the_31_elements():
    rows, columns = 2**16 + 1, 2**15
    x = np.zeros((rows, columns), np.int8)  # Pages that are only read take no memory.
    x[0, 0], x[-1, -2], x[-1, -1] = 1, 2, 3

    @te_ops.op
    def probe(x):
        wide = topi.cast(x, "int32")
        return topi.sum(wide), topi.sum(wide, 1), te.compute((2,), lambda i: x[rows - 1, i + 32766])

    total, row_sums, corner = probe(x)
    assert (total, row_sums[0], row_sums[-1], row_sums.sum()) == (6, 1, 5, 6)
    assert corner.tolist() == [2, 3]


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_tensors_that_require_grad():
    weight, t = torch.nn.Parameter(torch.ones(4, 6)), torch.ones(4, 6)
    for _ in REPEATS:
        with torch.no_grad():
            assert torch.equal(add(t, weight), 2 * t)
        with pytest.raises(te_ops.Error, match="add: `y` requires grad"):
            add(t, weight)
        with torch.autograd.forward_ad.dual_level(), pytest.raises(te_ops.Error, match="`y`"):
            add(t, torch.autograd.forward_ad.make_dual(t, t))


def test_outputs_ignore_the_default_device():
    t = torch.ones(4, 6)
    with torch.device("meta"):
        results = [add(t, t) for _ in REPEATS]
    assert all(torch.equal(result, 2 * t) for result in results)


def freed():
    tensor = torch.ones(4, 6)
    tensor.untyped_storage().resize_(0)
    return tensor


def fake():
    return torch._subclasses.FakeTensorMode().from_tensor(torch.ones(4, 6))


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: X.astype(np.complex64), "`y` has dtype complex64"),
        (lambda: X.astype(object), "`y` has dtype object"),
        (lambda: X.astype("datetime64[s]"), "`y` has dtype datetime64"),
        (lambda: np.ma.masked_less(X, 2), "`y` is a masked array"),
        (lambda: 2**70, "`y` must fit in int64"),
        (lambda: Foreign(X, device=(2, 1)), "`y` is on cuda:1 and `x` is on cpu"),
        (lambda: torch.ones(4, 6, device="meta"), "`y` is on meta and `x` is on cpu"),
        (lambda: torch.ones(4, 6).to_sparse(), "`y` must be a strided tensor"),
        (lambda: torch.ones(4, 6, dtype=torch.cfloat), "`y` has dtype torch.complex64"),
        (freed, "`y` must hold its own data"),
        (fake, "`y` must hold its own data"),
    ],
)
def test_bad_arrays(make, message):
    for x in (X, torch.from_numpy(X)):
        add(x, x)
        with pytest.raises(te_ops.Error, match=f"add: .*{message}"):
            add(x, make())


def test_arrays_on_a_gpu_that_cannot_be_served_are_refused():
    with pytest.raises(te_ops.Error, match="reverse: `x` is on rocm:0; expected the CPU or CUDA"):
        reverse(Foreign(X, device=(10, 0)))
    with pytest.raises(te_ops.Error, match=r"reverse: `x` is a Foreign on a GPU.*from_dlpack"):
        reverse(Foreign(X, device=(2, 0)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_tracers_that_would_take_the_result_for_a_constant_are_refused():
    t = torch.ones(4, 6)
    reverse(t)
    with pytest.raises(te_ops.Error, match="reverse: `x` is being traced"):
        torchscript.trace(lambda x: x + reverse(x), t)
    with pytest.raises(te_ops.Error, match="reverse: `x` is being traced"):
        make_fx(lambda x: reverse(x))(t)


def test_vmap_is_refused():
    reverse(torch.ones(4, 6))
    with pytest.raises(te_ops.Error, match="reverse: `x` must hold its own data"):
        torch.vmap(reverse)(torch.ones(2, 4, 6))


def test_an_index_out_of_bounds_is_an_error():
    gather = te_ops.op(lambda x, at: te.compute(at.shape, lambda i: x[at[i]]))
    for _ in REPEATS:
        assert gather(X[1], np.array([5, 0])).tolist() == [11, 6]
        with pytest.raises(te_ops.Error, match="out of bounds"):
            gather(X[1], np.array([6, 0]))


@pytest.mark.parametrize("shape", [(3, 4, 1, 5), (1, 4, 5, 1), (2, 4, 1, 3, 1)])
def test_channels_last_keeps_pytorchs_strides_on_axes_of_length_one(shape):
    form = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    x = torch.empty(shape, memory_format=form).zero_()
    assert te_ops.ops.relu(x).stride() == x.stride()


def test_pytorchs_zero_tensors_are_read_but_not_written():
    """They have no memory, though a slice of one has an address."""
    x, zeros = torch.from_numpy(X), torch._efficientzerotensor((5, 6))
    for y in (x, x, zeros[:4], zeros[1:], x):
        assert_array_equal(add(x, y), 2 * X if y is x else X)
    assert add(zeros[1, 1], 2.0) == 2
    add(x, x, out=x.clone())
    with pytest.raises(te_ops.Error, match="`out` must be writable"):
        add(x, x, out=zeros[1:])
