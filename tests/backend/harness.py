"""Runs a function eagerly and through the back end, and compares all that a caller can see."""

import warnings

import torch
from torch.utils import _pytree as pytree

from te_ops.torch._backend.regions.fusion import watching

PRODUCTS = "products, convolutions and attention are PyTorch's"


def copy_of(x):
    """A leaf with the same values and strides."""
    if not isinstance(x, torch.Tensor):
        return x
    storage = x.untyped_storage().clone()
    copy = x.new_empty(0).detach().set_(storage, x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def observe(function, inputs):
    """The outputs, the inputs afterwards, and the gradients for fixed random cotangents."""
    inputs = pytree.tree_map(copy_of, inputs)
    outputs = pytree.tree_leaves(function(*inputs))
    tensors = [x for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor)]
    leaves = [x for x in tensors if x.requires_grad]
    roots = [y for y in outputs if isinstance(y, torch.Tensor) and y.requires_grad]
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in roots]
    gradients = torch.autograd.grad(roots, leaves, cotangents, allow_unused=True) if roots else ()
    return {"outputs": outputs, "inputs": tensors, "gradients": list(gradients)}


def check(function, *inputs, exact=False, left=(), dynamic=False, **tolerances):
    """`left` names the ops besides products that may run in PyTorch. Returns the fused graphs."""
    torch.compiler.reset()
    # PyTorch 2.10 does not compile one of its own functions, unless ours calls it.
    caller = (lambda *xs: function(*xs)) if torch.__version__ < "2.11" else function
    compiled = torch.compile(caller, backend="te_ops", fullgraph=True, dynamic=dynamic)
    expected = observe(function, inputs)
    with watching() as graphs, warnings.catch_warnings():
        warnings.filterwarnings("error", "a region runs in PyTorch")
        actual = observe(compiled, inputs)
    tolerances = {"rtol": 0, "atol": 0} if exact else tolerances
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    for ours, eager in zip(actual["outputs"], expected["outputs"], strict=True):
        if isinstance(eager, torch.Tensor):
            assert strides(ours) == strides(eager)
    unfused = {(op, why) for graph in graphs for op, why in graph.left if why != PRODUCTS}
    assert {op for op, _ in unfused} <= set(left), unfused
    assert graphs
    return graphs


def strides(x):
    return [step for n, step in zip(x.shape, x.stride(), strict=True) if n > 1 and x.numel()]
