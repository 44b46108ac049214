"""Tensors that are more or less than dense memory: subclasses, zero tensors and views."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.ao.nn.quantized import FloatFunctional
from torch.testing import assert_close

from te_ops._runtime import arguments
from te_ops._runtime.cpu import allocate
from te_ops.torch import accelerate, wrap
from te_ops.torch._core.eager import dense
from tests.torch.bridge.test_wrap import Parts, normal, parts, swish
from tests.torch.qat_models import SHAPE, C, layer, prepare, twins

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")


class Image(torch.Tensor):
    pass


class Labelled:
    """No tensor, but PyTorch's functions take it."""

    def __init__(self, tensor, label):
        self.tensor, self.label = tensor, label

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        (x,) = arguments
        return cls(function(x.tensor), f"{function.__name__}({x.label})")


def torch_swish(x):
    return x * x.sigmoid()


@pytest.mark.parametrize("grad", [True, False])
def test_a_subclass_comes_back(grad):
    x = normal(3, 4, grad=grad)
    y = wrap(swish)(x.as_subclass(Image))
    assert type(y) is Image
    assert_close(y, torch_swish(x).as_subclass(Image))
    if grad:
        assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, torch_swish(x))))


def test_a_subclass_in_any_place_makes_every_output():
    result = wrap(parts)(normal(3, 4), normal(3, 4).as_subclass(Image))
    assert type(result) is Parts
    assert list(map(type, result)) == [Image, type(None), Image, Image]


def test_a_parameter_is_no_subclass_and_nor_is_one_that_is_switched_off():
    assert type(wrap(swish)(nn.Parameter(normal(3, 4)))) is torch.Tensor
    x = normal(3, 4).as_subclass(Image)
    with torch._C.DisableTorchFunctionSubclass():
        assert type(wrap(swish)(x)) is torch.Tensor


def test_an_override_gets_the_call():
    y = wrap(swish)(Labelled(x := normal(3, 4), "x"))
    assert y.label == "swish(x)"
    assert_close(y.tensor, torch_swish(x))


def test_a_subclass_under_torch_compile():
    function, x = wrap(swish), normal(3, 4, grad=False).as_subclass(Image)
    y = torch.compile(lambda x: function(x), backend="eager", fullgraph=True)(x)
    assert type(y) is Image
    assert_close(y, torch_swish(x))


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm2d(C), quantization.FakeQuantize, layer])
def test_an_accelerated_layer_keeps_a_subclass(make):
    assert type(accelerate(make())(torch.randn(SHAPE).as_subclass(Image))) is Image


def curvature(function, x):
    """The second derivative of `abs` is a zero tensor, and `cat` hands on slices of it."""
    x = x.detach().requires_grad_()
    y = torch.cat([function(x), function(x * 2)])
    (slope,) = torch.autograd.grad(F.l1_loss(y, torch.ones_like(y)), x, create_graph=True)
    return torch.autograd.grad((slope * x).square().sum(), x)


def test_a_second_derivative_through_an_l1_loss():
    assert_close(curvature(wrap(swish), normal(3, 4)), curvature(torch_swish, normal(3, 4)))


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm2d(C), quantization.FakeQuantize, layer])
def test_a_layers_second_derivative_through_an_l1_loss(make):
    torch.manual_seed(0)
    x = torch.randn(SHAPE)
    assert_close(*(curvature(model, x) for model in twins(make())))


def views(shape, rng):
    """Every order of the axes: dense, and with some of them expanded (a step of 0) or stepped."""
    rank = len(shape)
    for order in itertools.permutations(range(rank)):
        for steps in [[1] * rank, *(rng.choices(range(3), k=rank) for _ in range(6))]:
            sizes = [max(1, step * size) for step, size in zip(steps, shape, strict=True)]
            whole = torch.empty_permuted(sizes, order)
            yield whole[tuple(slice(None, None, step or 1) for step in steps)].expand(shape)


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 3, 4, 5), (3, 3, 1, 3)])
def test_any_view_is_laid_out_as_pytorch_lays_it_out(shape):
    def moving(strides):
        return [stride for stride, size in zip(strides, shape, strict=True) if size > 1]

    for x in views(shape, random.Random(0)):
        normalised = F.batch_norm(x, None, None, training=True)
        assert moving(dense(x).stride()) == moving(normalised.stride())
        output = allocate.tensor_strides(arguments.read("x", x).spec)
        assert moving(output) == moving(x.relu().stride())


def last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "make", [lambda: nn.BatchNorm2d(C), lambda: nn.SyncBatchNorm(C), quantization.FakeQuantize]
)
def test_a_layers_output_has_pytorchs_strides(make):
    stock, ours = twins(make())
    for x in (last(3, C, 6, 5).transpose(2, 3), last(1, *SHAPE[1:]).expand(SHAPE)):
        assert ours(x).stride() == stock(x).stride()


def test_a_quantized_sum_lies_as_its_second_term_if_the_first_is_expanded():
    stock, ours = twins(prepare(nn.Sequential(FloatFunctional())))
    terms = torch.randn(3, C, 1, 1).expand(SHAPE), last(*SHAPE)
    assert ours[0].add(*terms).stride() == stock[0].add(*terms).stride()
