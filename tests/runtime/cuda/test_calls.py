"""Calls on PyTorch's and CuPy's device arrays. A repeated call takes a fast path."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm import tirx

import te_ops
from te_ops._runtime.cuda import driver, frameworks
from te_ops._spec import ITEMSIZE, numpy_dtype
from te_ops.lang import te, topi
from tests.cuda import emulator, gpus
from tests.cuda.emulator import memory
from tests.runtime.small_ops import Summary, add, ramp, reverse, summarise

REPEATS = range(2)
# Large enough to be accessed 16 bytes at a time.
X, Y = ramp(24, 16), ramp(24, 16)[::-1].copy()


@te_ops.op
def total(x):
    return topi.sum(x)


@te_ops.op
def broadcast(x, value):
    return te.compute(x.shape, lambda *i: value())


def fresh(op):
    """The same op with nothing in memory, so that its first call is a first call."""
    return te_ops.op(op.__wrapped__)


def test_returns_arrays_of_the_same_library(gpu, general_calls):
    op = fresh(summarise)
    for x in (X, Y):
        result = op(gpu.put(x), gpu.put(Y))
        assert type(result) is Summary
        assert all(isinstance(array, gpu.array_type) for array in result)
        for got, expected in zip(result, (x + Y, x.sum(0), x[::-1]), strict=True):
            assert_array_equal(gpu.get(got), expected, strict=True)
    assert len(general_calls) == 1


def test_absent_inputs_and_disabled_outputs(gpu):
    for inputs in ([X], [X], [X, None], [X, None]):
        result = summarise(gpu.put(inputs[0]), *inputs[1:], total=False)
        assert result.total is None
        assert_array_equal(gpu.get(result.flipped), X[::-1])


@pytest.mark.parametrize("dtype", ITEMSIZE)
def test_every_dtype(gpu, dtype):
    x = ramp(5, 7, dtype=numpy_dtype(dtype))
    for _ in REPEATS:
        assert_array_equal(gpu.get(reverse(gpu.put(x))), x[::-1], strict=True)


@pytest.mark.parametrize("shape", [(), (0, 3)], ids=str)
def test_arrays_with_no_axes_or_no_elements(gpu, shape):
    x = np.full(shape, 3, np.float32)
    for _ in REPEATS:
        assert_array_equal(gpu.get(add(gpu.put(x), gpu.put(x))), x + x, strict=True)


def test_the_output_takes_the_memory_order_of_the_input(gpu):
    x = ramp(2, 3, 5, 8).transpose(0, 3, 1, 2)
    for array in (x, x, x.copy(), x.copy()):
        result = add(gpu.put(array), gpu.put(array))
        assert gpu.byte_strides(result) == array.strides
        assert_array_equal(gpu.get(result), 2 * x)


def test_misaligned_and_strided_views(gpu):
    wide = np.repeat(X, 2, axis=1)
    views = [gpu.put(X), gpu.misaligned(X), gpu.put(wide)[:, ::2], gpu.put(X)]
    assert add.compile(X, Y, target="cuda")._executable.program.alignments == (16, 16, 16)
    for x in views:
        assert_array_equal(gpu.get(add(x, gpu.put(Y))), X + Y)
    for out in [gpu.put(X), *views]:
        assert add(gpu.put(Y), gpu.put(Y), out=out) is out
        assert_array_equal(gpu.get(out), 2 * Y)


def test_cupy_views_with_negative_strides(gpu):
    if not isinstance(gpu, gpus.CuPyGpu):
        pytest.skip("PyTorch has no such views")
    for index in (np.s_[::-1], np.s_[:, ::-1], np.s_[::-1, ::-1]):
        assert_array_equal(gpu.get(add(gpu.put(X)[index], gpu.put(Y))), X[index] + Y)
        whole = gpu.put(X)
        add(gpu.put(X), gpu.put(Y), out=whole[index])
        assert_array_equal(gpu.get(whole)[index], X + Y)


def test_a_strided_out_leaves_the_gaps_alone(gpu):
    whole = gpu.put(np.zeros((24, 32), np.float32))
    add(gpu.put(X), gpu.put(Y), out=whole[:, 1::2])
    assert_array_equal(gpu.get(whole), np.stack([0 * X, X + Y], -1).reshape(24, 32))


@pytest.mark.parametrize("aligned", [True, False])
def test_in_place(gpu, aligned):
    put = gpu.put if aligned else gpu.misaligned
    for _ in REPEATS:
        reverse(gpu.put(X), out=gpu.put(Y))  # Its fast path must not serve the call in place.
        x, y = put(X), put(X)
        add(x, gpu.put(Y), out=x)
        reverse(y, out=y)
        assert_array_equal(gpu.get(x), X + Y)
        assert_array_equal(gpu.get(y), X[::-1])


def test_an_output_that_cannot_be_written_in_place_has_a_fast_path_too(gpu, general_calls):
    op = fresh(reverse)
    for x in (gpu.put(X), gpu.put(X)):
        assert op(x, out=x) is x
        assert_array_equal(gpu.get(x), X[::-1])
    assert len(general_calls) == 1


def test_a_view_of_an_input_is_told_from_an_array_apart(gpu):
    """No object comes twice in these calls, so only the addresses differ."""
    op = fresh(reverse)
    for _ in REPEATS:
        op(gpu.put(X), out=gpu.put(Y))
        x = gpu.put(X)
        op(x, out=x[:])
        assert_array_equal(gpu.get(x), X[::-1])


def test_a_call_in_place_makes_no_later_call_copy(gpu, general_calls):
    op, x = fresh(reverse), gpu.put(X)
    op(x, out=x[:])
    for _ in REPEATS:
        op(x, out=gpu.put(Y))
    assert len(general_calls) == 2


def test_an_out_of_nones_has_a_fast_path(gpu, general_calls):
    op = fresh(summarise)
    for out in ([None] * 3, [None] * 3, (None,) * 3, None):
        assert_array_equal(gpu.get(op(gpu.put(X), out=out).flipped), X[::-1])
    assert len(general_calls) == 1


def test_an_array_given_twice_is_told_from_two_arrays(gpu):
    op, x, y = fresh(add), gpu.put(X), gpu.put(Y)
    for first, second in [(x, x), (x, y), (y, y), (y, x)]:
        assert_array_equal(gpu.get(op(first, second)), gpu.get(first) + gpu.get(second))


def test_some_outputs_given(gpu, general_calls):
    op = fresh(summarise)
    for _ in REPEATS:
        sums = gpu.put(X[0])
        result = op(gpu.put(X), gpu.put(Y), out=(None, sums, None))
        assert result.total is sums
        assert_array_equal(gpu.get(sums), X.sum(0))
        assert_array_equal(gpu.get(result.shifted), X + Y)
    assert len(general_calls) == 1


def test_an_overlapping_out_is_refused(gpu):
    whole, y = gpu.put(ramp(48, 16)), gpu.put(Y)
    add(whole[:24], y, out=whole[24:])
    for x, out in [(whole[:24], whole[23:47]), (whole[23:47], whole[:24])]:
        with pytest.raises(te_ops.Error, match="add: `out` overlaps the input `x`"):
            add(x, y, out=out)


@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [
        ((0.1, -2.5), "float32"),
        ((3, -4), "int32"),
        ((-(2**40) - 5, 2**33), "int64"),
        ((True, False), "bool"),
        ((np.float16(1.5), np.float16(-3)), "float16"),
        ((np.float64(0.1), np.float64(-1e300)), "float64"),
    ],
)
def test_numbers_as_inputs(gpu, numbers, dtype):
    for number in numbers:
        result = gpu.get(broadcast(gpu.put(X), number))
        assert_array_equal(result, np.full(X.shape, number, dtype), strict=True)


def test_one_kernel_takes_a_number_or_an_array_of_no_axes(gpu):
    @te_ops.op
    def scaled(x, factor):
        def body(inputs, outputs):
            return tirx.BufferStore(outputs[0], tirx.BufferLoad(inputs[0], []), [0])

        return x * factor, te.extern([1], [factor], body, dtype="float32")

    kernel = scaled.compile(X, 0.0, target="cuda")
    for factor in (2.0, -3.0):
        for given in (factor, gpu.put(np.array(factor, "float32"))):
            product, copy = kernel(gpu.put(X), given)
            assert_array_equal(gpu.get(product), X * factor)
            assert gpu.get(copy) == [factor]


def test_an_integer_takes_the_width_that_it_needs(gpu):
    for number, dtype in [(3, "int32"), (2**40, "int64"), (3, "int32")]:
        result = gpu.get(broadcast(gpu.put(X), number))
        assert_array_equal(result, np.full(X.shape, number, dtype), strict=True)


def test_workspaces_and_another_stream(gpu):
    x = ramp(300, 401)
    assert total.compile(x, target="cuda")._executable.program.workspaces
    for _ in REPEATS:
        with gpu.new_stream(0):
            assert gpu.get(total(gpu.put(x))) == x.sum()


def test_all_work_goes_to_the_current_stream_of_the_arrays_device(emulated_gpu):
    gpu = emulated_gpu
    for device in (0, 0, 1, 1):
        x = gpu.put(X, device)
        add(x, 2.0)
        assert memory.take_activity() == [("launch", device, 0)]
        with gpu.new_stream(0) as first, gpu.new_stream(1) as second:
            result = add(x, 3.0)
        stream = (first, second)[device]
        assert memory.take_activity() == [("launch", device, stream)]
        assert_array_equal(gpu.get(result), X + 3)


def test_the_callers_context_stays_current(emulated_gpu):
    first, second = emulator.device(0), emulator.device(1)
    for current in (first, second):
        with current.made_current():
            reverse(emulated_gpu.put(X, 1))
            assert current.is_current()
        assert not first.is_current() and not second.is_current()


def test_mixed_devices_are_refused(emulated_gpu):
    x, elsewhere = emulated_gpu.put(X), emulated_gpu.put(X, 1)
    add(x, x), add(x, x, out=x), add(X, X), add(X, X, out=X.copy())
    for inputs, out, message in [
        ((x, X), None, "`x` is on cuda:0 and `y` is on cpu"),
        ((X, x), None, "`y` is on cuda:0 and `x` is on cpu"),
        ((x, elsewhere), None, "`x` is on cuda:0 and `y` is on cuda:1"),
        ((x, x), X.copy(), "`x` is on cuda:0 and `out` is on cpu"),
        ((x, x), elsewhere, "`x` is on cuda:0 and `out` is on cuda:1"),
        ((X, X), x, "`out` is on cuda:0 and `x` is on cpu"),
    ]:
        with pytest.raises(te_ops.Error, match=f"add: arrays must be on one device, but {message}"):
            add(*inputs, out=out)


def test_mixed_libraries_are_refused(needs_emulator, monkeypatch):
    x, y = (gpus.emulate(monkeypatch, library).put(X) for library in ("torch", "cupy"))
    with pytest.raises(te_ops.Error, match=r"add: .* `x` is PyTorch's and `y` is CuPy's"):
        add(x, y)


def test_a_kernel_takes_arrays_of_its_own_device(gpu):
    x = gpu.put(X)
    for kernel in (reverse.compile(x), reverse.compile(X, target="cuda")):
        for _ in REPEATS:
            assert_array_equal(gpu.get(kernel(x)), X[::-1])
        with pytest.raises(te_ops.Error, match=r"reverse: a CUDA kernel .* `x` is on the CPU"):
            kernel(X)
        with pytest.raises(te_ops.Error, match=r"reverse: `x` must have shape \(24, 16\)"):
            kernel(x[1:])
        with pytest.raises(te_ops.Error, match="reverse: `x` must have the memory order"):
            kernel(gpu.put(np.asfortranarray(X)))
    with pytest.raises(te_ops.Error, match=r"reverse: `x` is on cuda:0, .* is for the CPU"):
        reverse.compile(x, target="cpu")(x)


def test_threads(gpu):
    op = fresh(add)

    def call(i):
        return all((gpu.get(op(gpu.put(X), float(i))) == X + i).all() for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(4)))


def test_an_index_out_of_bounds_traps(emulated_gpu):
    @te_ops.op
    def take(x, indices):
        return te.compute(indices.shape, lambda i: x[indices[i]])

    x, put = emulated_gpu.put(X[0]), emulated_gpu.put
    assert_array_equal(emulated_gpu.get(take(x, put(np.int32([15, 2])))), X[0, [15, 2]])
    with pytest.raises(te_ops.Error, match=r"take: .*trap"):
        take(x, put(np.int32([16, 2])))


def test_without_a_driver_a_call_says_what_to_install(emulated_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "LIBRARY", str(tmp_path / "libcuda.so.1"))
    with pytest.raises(te_ops.Error, match=r"reverse: .* install the driver"):
        fresh(reverse)(emulated_gpu.put(X))


def test_pytorch_tensors_that_require_grad(torch_gpu):
    x = torch_gpu.put(X).requires_grad_()
    with torch_gpu.torch.no_grad():
        for _ in REPEATS:
            assert_array_equal(torch_gpu.get(reverse(x)), X[::-1])
    with pytest.raises(te_ops.Error, match="reverse: `x` requires grad"):
        reverse(x)


def test_a_fast_path_stands_aside_for_pytorchs_modes(torch_gpu):
    from torch.fx.experimental.proxy_tensor import make_fx

    torch, op, x = torch_gpu.torch, fresh(reverse), torch_gpu.put(X)
    out = op(x)
    with pytest.raises(te_ops.Error, match="is being traced"):
        make_fx(lambda: op(x))()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(te_ops.Error, match="wrap"):
        op(torch.autograd.forward_ad.make_dual(x, x))
    with torch.inference_mode():
        op(x, out=out)
        frozen = op(x)
        op(x, out=frozen)
    with pytest.raises(te_ops.Error, match="inference tensor"):
        op(x, out=frozen)


def test_pytorch_learns_that_out_was_modified(torch_gpu):
    op, x, out = fresh(reverse), torch_gpu.put(X), torch_gpu.put(Y)
    for _ in REPEATS:
        before = out._version
        op(x, out=out)
        assert out._version > before


def test_pytorch_views_that_broadcast_or_negate(torch_gpu):
    x = torch_gpu.put(X)
    reverse(x)
    assert_array_equal(torch_gpu.get(reverse(x._neg_view())), -X[::-1])
    assert_array_equal(torch_gpu.get(reverse(x[0].expand(24, 16))), np.tile(X[0], (24, 1)))


@pytest.mark.skipif("torch" not in gpus.real_libraries(), reason="needs PyTorch on a real GPU")
def test_a_cuda_graph_captures_a_call():
    gpu = gpus.real("torch")
    values, graph = ramp(300, 401), gpu.torch.cuda.CUDAGraph()
    x = gpu.misaligned(values)
    total(add(x, 1.0))
    with gpu.torch.cuda.graph(graph):
        result = total(add(x, 1.0))
    x += 1
    graph.replay()
    assert gpu.get(result) == (values + 2).sum()


@pytest.mark.parametrize("emulated_gpu", ["cupy-emulated"], indirect=True)
def test_cupy_memory_that_a_graph_captures_is_never_given_back(emulated_gpu, monkeypatch):
    monkeypatch.setattr(frameworks, "_captured", [])
    x, op = emulated_gpu.put(ramp(4096, 64)), fresh(total)
    with emulated_gpu.cupy.cuda.Stream() as stream:
        op(x)
        assert not frameworks._captured
        stream.capturing = True
        result = op(x)
    kept = [memory.ptr for memory in frameworks._captured]
    assert result.data.ptr in kept and len(kept) > 1  # The workspace too.
