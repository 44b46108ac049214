"""Wrapped ops at many sizes: in eager mode, and with the symbolic sizes of PyTorch's tracers."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import te_ops
from te_ops._frontend.values import shape_of
from te_ops._jit import memory_cache
from te_ops._symbolic.size import are_constant
from te_ops.lang import te, topi
from te_ops.torch import wrap
from tests.torch.bridge.test_wrap import assert_same_training, normal, saved_by


def normalised(x):
    return x * topi.rsqrt(topi.sum(x * x, axis=1, keepdims=True))


def expected(x):
    return F.normalize(x, dim=1)


def any_size(function):
    return wrap(te_ops.op(function, dynamic=True))


def is_symbolic(x):
    """Some of te-ops' own functions take another way by this."""
    return not are_constant(*shape_of(x))


def compiled(function, graphs, **options):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def test_after_a_third_size_nothing_is_traced():
    traces = []
    ours = wrap(te_ops.op(lambda x: traces.append(x) or normalised(x)))
    for rows in 2, 3, 4:
        assert_same_training(ours, expected, normal(rows, 16))
    traces.clear()
    for rows in 1, 5, 33, 2:
        assert_same_training(ours, expected, normal(rows, 16))
    assert not traces
    assert {t.shape for t in saved_by(ours, normal(7, 16))[1]} == {(7, 16), (7, 1)}


def test_second_derivatives_serve_all_sizes(builds):
    def penalty(function):
        return lambda x: torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]

    ours = penalty(any_size(lambda x: topi.sum(x * x * x, axis=1)))
    for i, shape in enumerate([(3, 4), (1, 7), (6, 1)]):
        assert_same_training(ours, lambda x: 3 * x * x, normal(*shape))
        assert i == 0 or not builds
        builds.clear()


def test_a_gradient_has_extents_and_an_order_that_nothing_saved_shows():
    ours = any_size(lambda x: topi.sum(x, axis=(2, 3)))
    for shape in (2, 3, 4, 5), (2, 3, 6, 1), (1, 2, 2, 2), (2, 3, 0, 2):
        x = normal(*shape).contiguous(memory_format=torch.channels_last)
        (dx,) = torch.autograd.grad(y := ours(x), x, y)
        assert_close(dx, x.sum((2, 3), keepdim=True).expand(shape))
        assert 0 in shape or dx.is_contiguous(memory_format=torch.channels_last)


def test_state_is_copied_only_while_it_is_short():
    ours = any_size(lambda x, state: x * state)
    for length in 20_000, 16_384, 16_385, 3:
        x, state = normal(length), torch.full((length,), 2.0, dtype=torch.float64)
        y, (saved,) = saved_by(ours, x, state)
        assert (saved.data_ptr() == state.data_ptr()) == (length > 16_384)
        state += length <= 16_384
        assert_close(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 2))


def test_a_trace_that_takes_another_way_reads_no_saved_intermediate():
    def swapped(x):
        first, second = (topi.exp(topi.sum(x * k, axis=1, keepdims=True)) for k in (0.1, 0.2))
        if is_symbolic(x):
            return x * first + x * x * second
        return te.compute(x.shape, lambda i, j: x[i, j] * (x[i, j] * second[i, 0] + first[i, 0]))

    def theirs(x):
        total = x.sum(1, keepdim=True)
        return x * (0.1 * total).exp() + x * x * (0.2 * total).exp()

    x = normal(3, 16)
    y = any_size(swapped)(x)
    with memory_cache.recording():  # Its kernels are for fixed shapes.
        assert_close(torch.autograd.grad(y, x, y), torch.autograd.grad(theirs(x), x, y))


def test_such_an_op_saves_the_inputs_of_its_intermediates():
    def scaled(w, x):
        total = topi.sum(x, axis=1)
        return w * (total if is_symbolic(x) else topi.identity(total))

    w, x = normal(3), normal(3, 16, grad=False)
    y = any_size(scaled)(w, x)
    with memory_cache.recording():
        assert_close(torch.autograd.grad(y.sum(), w)[0], x.sum(1))


def test_checkpointing_repeats_a_call_as_it_was():
    ours = wrap(te_ops.op(lambda x: topi.exp(x)))
    inputs = [normal(rows) for rows in (2, 3, 4, 5)]
    total = sum(checkpoint(ours, x, use_reentrant=False).sum() for x in inputs)
    assert_close(torch.autograd.grad(total, inputs), [x.exp() for x in inputs])


def test_one_graph_and_one_pair_of_kernels_serve_all_sizes(builds):
    wrapped, graphs = wrap(te_ops.op(lambda x: topi.sum(normalised(x), axis=0))), []
    ours = compiled(lambda x: wrapped(x.sin()) * 2, graphs, dynamic=True)
    for i, shape in enumerate([(3, 16), (5, 9), (7, 7)]):
        assert_same_training(ours, lambda x: expected(x.sin()).sum(0) * 2, normal(*shape))
        assert i == 0 or not builds
        builds.clear()
    assert len(graphs) == 1


def test_what_the_op_asks_of_a_size_is_a_guard():
    def head(x):
        rows = x.shape[0] // 2 if int(x.shape[1]) * 2 <= x.shape[0] else x.shape[0]
        return te.compute((rows, x.shape[1]), lambda i, j: x[i, j])

    wrapped, graphs = wrap(te_ops.op(head)), []
    ours = compiled(lambda x: wrapped(x) + 1, graphs, dynamic=True)
    for shape, rows, count in ((9, 3), 4, 1), ((12, 3), 6, 1), ((5, 3), 5, 2), ((5, 2), 2, 3):
        x = normal(*shape, grad=False)
        assert_close(ours(x), x[:rows] + 1)
        assert len(graphs) == count


def test_a_graph_knows_the_strides_where_shapes_are_equal_by_chance():
    wrapped = wrap(te_ops.op(lambda x: topi.transpose(x)))
    ours = compiled(lambda x: (y := wrapped(x), y.stride()), [], dynamic=True)
    for shape in (3, 5), (4, 4), (5, 3):
        x = normal(*shape, grad=False).T
        y, promised = ours(x)
        assert y.stride() == promised == wrapped(x).stride()
        assert_close(y, x.T)


def test_export_keeps_a_dimension_dynamic():
    class Model(torch.nn.Module):
        def forward(self, x):
            return wrapped(x)

    wrapped, rows = wrap(te_ops.ops.relu), {"x": {0: torch.export.Dim("rows")}}
    exported = torch.export.export(Model(), (normal(3, 4),), dynamic_shapes=rows).module()
    for count in 1, 6:
        assert_same_training(exported, F.relu, normal(count, 4))


def test_both_kernels_are_begun_by_the_forward_call(builds):
    y = wrap(te_ops.op(lambda x: topi.tanh(x) * 1.25))(x := normal(3))
    builds.clear()
    assert_close(torch.autograd.grad(y.sum(), x)[0], 1.25 / x.cosh() ** 2)
    assert not builds
