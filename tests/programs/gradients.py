"""What PyTorch says a program's gradients are, and how far from that rounding may take them.

Gradients are sums that may be regrouped, so no fixed tolerance is both safe and tight. The bound is
measured instead. PyTorch differentiates in float64, then does so a few times more with each rounded
value and each cotangent disturbed by many units in the last place of the program's dtype. A kernel
may be off by as much as the furthest of those runs.
"""

import numpy as np
import torch
from hypothesis import reject

from tests.programs import composites, scans
from tests.programs.operations import OPERATIONS
from tests.programs.ranges import Range, is_float

_NOISE_ULPS = 64
_DISTURBED_RUNS = 6
#: Past this, a product of a few values could overflow in one grouping and not in another.
_LARGEST = 1e9
_ROUNDED = {
    *("add", "subtract", "multiply", "divide", "sqrt", "rsqrt", "exp", "log", "tanh", "erf"),
    *("sin", "power", "sigmoid", "sum", "**", "mean", "log1p", "expm1", "softplus"),
    "scatter_add",
    *composites.ROUNDED,
    *scans.ROUNDED,
}


def cotangents_and_gradients(program):
    """Random cotangents for the program's results, and the ranges of its gradients."""
    inputs, rng = program.inputs(), np.random.default_rng(0)
    dtype, info = inputs[0].dtype, np.finfo(inputs[0].dtype)
    shapes = [result.shape for result in program.expected() if is_float(result.dtype)]
    cotangents = [rng.normal(size=shape).astype(dtype) for shape in shapes]

    true = _differentiate(program, inputs, cotangents, lambda like, steps: 1)
    if not all(np.all(np.abs(gradient) < _LARGEST) for gradient in true):
        reject()

    def noise(like, steps):
        size = _NOISE_ULPS * float(info.eps) + steps * 2.0**-53
        return 1 + size * torch.tensor(rng.normal(size=like.shape))

    runs = [_differentiate(program, inputs, cotangents, noise) for _ in range(_DISTURBED_RUNS)]
    expected = []
    for gradient, *disturbed in zip(true, *runs, strict=True):
        error = np.abs(np.array(disturbed) - gradient).max(initial=0) + float(info.tiny) * _LARGEST
        expected.append(Range.of(*((gradient + e).astype(dtype) for e in (-error, error))))
    return cotangents, expected


def _differentiate(program, inputs, cotangents, noise):
    def apply(name, *arguments):
        # A scan rounds to float64 at each step and carries that on, in PyTorch as in a kernel.
        steps = scans.length(*arguments) if name in scans.ROUNDED else 0
        # Each use of a value is disturbed apart, so that terms which cancel show their size.
        result = OPERATIONS[name].torch(torch, *(disturbed(a, steps) for a in arguments))
        if result.is_floating_point() and not (result.abs() < _LARGEST).all():
            reject()
        if {name, *(a for a in arguments if isinstance(a, str))} & _ROUNDED:
            # Behind autograd's back, which thus also reads it so where a derivative needs it.
            result.data.mul_(noise(result, steps))
        return result

    def disturbed(argument, steps=0):
        if not getattr(argument, "requires_grad", False):
            return argument
        use = argument.view_as(argument)
        use.register_hook(lambda cotangent: cotangent * noise(cotangent, steps))
        return use

    def tensor(array):
        is_index = not is_float(array.dtype)
        return torch.tensor(array) if is_index else torch.tensor(array).double().requires_grad_()

    tensors = list(map(tensor, inputs))
    leaves, values = [x for x in tensors if x.requires_grad], program.values(tensors, apply)
    results = [values[i] for i in program.results if values[i].is_floating_point()]
    pairs = zip(results, cotangents, strict=True)
    loss = sum((disturbed(result) * torch.tensor(seed)).sum() for result, seed in pairs)
    if loss.requires_grad:
        loss.backward()
    return [np.zeros(x.shape) if x.grad is None else x.grad.numpy() for x in leaves]
