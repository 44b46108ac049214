"""Wrapped ops under torch.library's checks, torch.compile and torch.export."""

import enum
import io
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import te_ops
from te_ops import ops
from te_ops.lang import topi
from te_ops.torch import wrap
from te_ops.torch._bridge import names
from tests.torch.bridge.test_wrap import assert_same_training, normal, parts, swish


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager"} | options)


Factor = enum.IntEnum("Factor", {"TWO": 2, "THREE": 3})
Options = namedtuple("Options", "factor")


def times(factor):
    return lambda x: x * factor


def applied(x, *, function):
    return function(x)


mapped = wrap(te_ops.op(applied))
scaled = wrap(te_ops.op(lambda x, *, factor: x * float(factor)))
by_first = wrap(te_ops.op(lambda x, *, functions: functions[0](x)))
by_options = wrap(te_ops.op(lambda x, *, options: x * options.factor))

#: A call that multiplies x by a factor, and how to make its other argument of that factor.
MULTIPLIERS = {
    "closure": (lambda x, f: mapped(x, function=f), times),
    "op": (lambda x, f: mapped(x, function=f), lambda factor: te_ops.op(times(factor))),
    "in a list": (lambda x, f: by_first(x, functions=[f]), times),
    "in a partial": (lambda x, f: mapped(x, function=partial(applied, function=f)), times),
    "in a lambda": (lambda x, f: mapped(x, function=lambda y: f(y)), times),
    "enum": (lambda x, factor: scaled(x, factor=factor), Factor),
    "named tuple": (lambda x, options: by_options(x, options=options), Options),
}


def test_opcheck():
    x = normal(2, 3, 4, 4).contiguous(memory_format=torch.channels_last).detach().requires_grad_()
    for op, inputs, attributes in [(swish, (x,), {"beta": 2.0}), (parts, (x, x.detach()), {})]:
        assert set(torch.library.opcheck(wrap(op), inputs, attributes).values()) == {"SUCCESS"}


def test_wrap_inside_a_compiled_function():
    def ours(x):
        result = wrap(parts)(wrap(swish)(x, beta=2.0), 2.5)
        assert result.disabled is None
        return result.product + result.winner[:, None]

    def theirs(x):
        y = x * torch.sigmoid(2 * x)
        return y * 2.5 + y.argmax(1, keepdim=True)

    assert_same_training(compiled(ours), theirs, normal(3, 4))


def test_another_op_or_attribute_is_another_graph():
    apply = compiled(lambda f, x, **attributes: f(x, **attributes))
    x = normal(3, 4, grad=False)
    assert_close(apply(wrap(swish), x), F.silu(x))
    assert_close(apply(wrap(ops.relu), x), x.relu())
    for beta in 2.0, 3.0:
        assert_close(apply(wrap(swish), x, beta=beta), x * torch.sigmoid(beta * x))
    assert_close(apply(mapped, x, function=topi.exp), x.exp())
    assert_close(apply(mapped, x, function=topi.tanh), x.tanh())


@pytest.mark.parametrize("kind", MULTIPLIERS)
def test_attributes_that_differ_only_inside_are_told_apart(kind):
    call, make = MULTIPLIERS[kind]
    breaks = kind == "in a lambda" and torch.__version__ < "2.11"
    ours, x = torch.compile(call, backend="eager", fullgraph=not breaks), normal(3, grad=False)
    arguments = {factor: make(factor) for factor in (2, 3)}
    for factor, argument in arguments.items():
        assert_close(ours(x, argument), x * factor)
    # Past a break, the lambda is a new function at each call.
    with torch.compiler.set_stance("default" if breaks else "fail_on_recompile"):
        assert_close(ours(x, arguments[2]), x * 2)


def test_an_attribute_that_is_no_constant_is_a_graph_break():
    def call(x, factor, step):
        return mapped(scaled(x, factor=factor), function=lambda y: y + step)

    ours, x = torch.compile(call, backend="eager"), normal(3, grad=False)
    for factor, step in (2, 1.0), (3, 4.0):
        assert_close(ours(x, np.float32(factor), step), x * factor + step)


def test_an_unknown_attribute_keeps_its_error():
    ours = torch.compile(lambda x: mapped(x, functoin=topi.exp), backend="eager")
    with pytest.raises(te_ops.Error, match="unknown attribute `functoin`"):
        ours(normal(3))


def test_dynamic_shapes_and_numbers():
    wrapped = wrap(parts)
    ours = compiled(lambda x, factor: wrapped(x, factor).product, dynamic=True)
    for rows, factor in (3, 2.5), (3, 3.5), (5, 3.5):
        assert_same_training(ours, torch.mul, normal(rows, 4), factor)


def test_an_exported_graph_trains():
    class Model(torch.nn.Module):
        def forward(self, x):
            return wrap(swish)(x)

    exported = torch.export.export(Model(), (normal(3, 4, grad=False),))
    assert "te_ops.call" in str(exported.graph)
    assert_same_training(exported.module(), F.silu, normal(3, 4))


def test_a_saved_graph_finds_catalogue_ops_in_another_process(monkeypatch):
    class Model(torch.nn.Module):
        def forward(self, x):
            y = self.op(x)
            return y[0] if isinstance(y, tuple) else y

    def saved(op):
        model = Model()
        model.op = wrap(op)
        torch.export.save(torch.export.export(model, (normal(3, 4),)), file := io.BytesIO())
        return file

    files = saved(ops.top_k.bind(k=2)), saved(swish)
    monkeypatch.setattr(names, "_names", {})
    monkeypatch.setattr(names, "_named", {})
    listed, own = (torch.export.load(file).module() for file in files)
    assert_same_training(listed, lambda x: x.topk(2).values, normal(3, 4))
    with pytest.raises(te_ops.Error, match="the op swish, which another process traced"):
        own(normal(3, 4))


def test_a_backward_graph_from_pytorchs_cache_finds_its_op(monkeypatch):
    """On a hit in that cache, only the forward call is traced."""
    monkeypatch.setattr(names, "_names", {})
    monkeypatch.setattr(names, "_named", {})
    torch.ops.te_ops.call(names.name_of(ops.relu), [normal(3, 4)])
    assert any(name.startswith("vjp(relu):") for name in names._named)


def test_a_compiled_graph_refuses_an_op_that_has_changed():
    factor = 1
    shifted = te_ops.op(lambda x: x + 1)
    shifted.bprop(lambda x, out, dout: (dout if factor == 1 else dout * factor,))
    wrapped, x = wrap(shifted), normal(3)
    ours = compiled(lambda x: wrapped(x).sum())
    assert_close(torch.autograd.grad(ours(x), x)[0], torch.ones_like(x))
    factor = 2
    with pytest.raises(te_ops.Error, match=r"has changed .* torch\.compiler\.reset"):
        ours(x)
    torch.compiler.reset()
    y = ours(x)
    assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], torch.full_like(x, 2))
    factor = 3
    with pytest.raises(te_ops.Error, match="has changed since the graph was compiled"):
        y.backward()


def test_meta_tensors():
    result = wrap(parts)(torch.empty(3, 4, dtype=torch.float64, device="meta"), 2.5)
    assert result.product.is_meta and result.winner.shape == (3,) and result.disabled is None


def test_inductor_keeps_the_strides_that_a_kernel_was_traced_for():
    x = normal(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    ours = compiled(lambda x: wrap(swish)(wrap(swish)(x)), backend="inductor")
    assert ours(x).stride() == x.stride()
    y, expected = ours(x), F.silu(F.silu(x))
    assert_close(y, expected)
    assert_close(torch.autograd.grad(y, x, x), torch.autograd.grad(expected, x, x))


def test_a_call_without_wrap_is_a_graph_break():
    x = torch.linspace(-2, 2, 12).reshape(3, 4)
    for call in (ops.relu, ops.relu.compile(x)):
        traced = torch.compile(lambda x, call=call: call(x + 1) * 2, backend="eager")
        for value in (x, -x):
            assert_close(traced(value), (value + 1).relu() * 2)
