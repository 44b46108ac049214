"""Batch, instance, layer, RMS and group norm."""

import pytest
import torch
import torch.nn.functional as F

from tests.backend.harness import check

aten = torch.ops.aten
FAKE_GROUP_NORM = pytest.mark.xfail(
    torch.__version__ >= "2.14", reason="its fake group norm loses channels_last"
)
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def normal(*shape, dtype=torch.float32, grad=True):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def images(dtype=torch.float32):
    x = torch.randn(4, 6, 5, 3).to(dtype, memory_format=torch.channels_last)
    return x.requires_grad_()


def batch_norms(x, weight, bias, mean, variance):
    return (
        F.batch_norm(x, mean.clone(), variance.clone(), weight, bias),
        F.batch_norm(x, mean, variance, weight, bias, training=True, momentum=0.3).relu(),
        F.instance_norm(x, weight=weight, bias=bias),
    )


def other_norms(x, weight, bias, row):
    return (
        F.layer_norm(x, [3], row, row * 2),
        F.layer_norm(x, x.shape[2:]),
        F.group_norm(x, 2, weight, bias),
    )


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_batch_norm_and_its_running_statistics():
    running = normal(6, grad=False), torch.rand(6) + 0.5
    check(batch_norms, images(), normal(6), normal(6), *running, dynamic=True, **CLOSE)


@FAKE_GROUP_NORM
def test_layer_and_group_norm():
    check(other_norms, images(), normal(6), normal(6), normal(3), **CLOSE)


@FAKE_GROUP_NORM
def test_sixteen_bit_data_with_float32_parameters():
    def norms(x, weight, mean, variance, row):
        return (
            torch.native_batch_norm(x, weight, weight, mean, variance, True, 0.1, 1e-5),
            torch.native_layer_norm(x, [3], row, row, 1e-5),
            F.group_norm(x, 3, weight, weight),
        )

    x, running = images(torch.bfloat16), (torch.zeros(6), torch.ones(6))
    check(norms, x, normal(6), *running, normal(3), rtol=2e-2, atol=6e-2)


def test_the_ops_that_only_cuda_graphs_hold():
    x, weight, dy = normal(7, 9), normal(9), normal(7, 9, grad=False)

    def rms_norm(x, weight, dy):
        y, rstd = aten._fused_rms_norm(x, [9], weight, None)
        return y, aten._fused_rms_norm_backward(dy, x, [9], rstd, weight, [True, True])

    y = F.rms_norm(x, [9], weight)
    with torch.no_grad():
        actual = torch.compile(rms_norm, backend="te_ops", fullgraph=True)(x, weight, dy)
    torch.testing.assert_close(actual, (y, torch.autograd.grad(y, (x, weight), dy)))


def test_a_large_mean_costs_no_digits_and_equal_values_give_zero():
    def norms(x):
        return F.layer_norm(x, [100]), F.batch_norm(x.T, None, None, training=True)

    x = torch.randn(3, 100) + 1000
    x[0] = 1000.1
    rows, columns = torch.compile(norms, backend="te_ops", fullgraph=True)(x)
    for y in (rows, columns.T):
        assert not y[0].any()
        torch.testing.assert_close(y, F.layer_norm(x.double(), [100]).float(), rtol=0, atol=2e-4)


def test_parameters_of_another_dtype_get_eagers_error():
    norm = torch.compile(lambda x, w: F.layer_norm(x, [3], w), backend="te_ops")
    with pytest.raises(RuntimeError, match="mixed dtype"):
        norm(torch.randn(2, 3), torch.ones(3, dtype=torch.float64))


def explanations(graph):
    for region, _ in graph.regions:
        yield region.op.compile(*(x.argument for x in region.program.inputs)).explain()


def test_layer_norm_walks_along_rows_and_sums_columns_in_the_same_pass():
    def embed(tokens, table, weight):
        return F.layer_norm(F.embedding(tokens, table), [512], weight, weight)

    inputs = torch.randint(9, (4, 128)), normal(9, 512, grad=False), normal(512)
    forward, _ = check(embed, *inputs, rtol=1e-4, atol=2e-4)
    assert not any("outer reduction" in text for text in explanations(forward))
    _, backward = check(F.layer_norm, normal(512, 512), [512], normal(512), rtol=1e-4, atol=2e-4)
    assert any("in cache, " in text for text in explanations(backward))
