"""Cases for layer norm, softmax and swish as users' ops, forward and with a derived backward."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import te_ops
from te_ops._bench import op_cases
from te_ops._bench.op_cases import OpCase
from te_ops._bench.peers import from_torch, to_torch
from te_ops.ops._core.record import Record
from te_ops.ops._core.reference import wide
from te_ops.ops._core.samples import Case, Draw, workloads

#: The results in float64, given the inputs and, last, the cotangent.
_Formula = Callable[..., tuple[np.ndarray, ...]]


def _standardized(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    inv_std = 1 / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return (x - x.mean(-1, keepdims=True)) * inv_std, inv_std


def _layer_norm_grad(*inputs: np.ndarray) -> tuple[np.ndarray, ...]:
    x, gamma, _, dy = inputs
    (x_hat, inv_std), g = _standardized(x), dy * gamma
    dx = inv_std * (g - g.mean(-1, keepdims=True) - x_hat * (g * x_hat).mean(-1, keepdims=True))
    return dx, (dy * x_hat).sum(0), dy.sum(0)


def _softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x)
    return weights / weights.sum(-1, keepdims=True)


def _softmax_grad(x: np.ndarray, dy: np.ndarray) -> tuple[np.ndarray, ...]:
    y = _softmax(x)
    return (y * (dy - (dy * y).sum(-1, keepdims=True)),)


def _swish_grad(x: np.ndarray, dy: np.ndarray) -> tuple[np.ndarray, ...]:
    gate = 1 / (1 + np.exp(-x))
    return (dy * gate * (1 + x * (1 - gate)),)


class Layer(NamedTuple):
    forward: _Formula
    backward: _Formula
    #: As (rows, width).
    shapes: Sequence[tuple[int, int]]
    #: The float32 vectors that follow x.
    vectors: int = 0
    reduces: bool = True


LAYERS = {
    # Tokens by a model's width.
    "layer_norm": Layer(
        lambda x, gamma, beta: (_standardized(x)[0] * gamma + beta,),
        _layer_norm_grad,
        ((2048, 768), (16384, 1024), (4096, 4096)),
        vectors=2,
    ),
    # Attention scores of short and long sequences, and logits over a vocabulary.
    "softmax": Layer(
        lambda x: (_softmax(x),), _softmax_grad, ((12288, 128), (16384, 1024), (512, 32000))
    ),
    # Tokens by the width of a feed-forward block.
    "swish": Layer(
        lambda x: (x / (1 + np.exp(-x)),),
        _swish_grad,
        ((512, 3072), (4096, 4096), (2048, 11008)),
        reduces=False,
    ),
}


def cases(op: te_ops.Op, shapes: Sequence[tuple[int, int]] = ()) -> Iterator[OpCase]:
    """The cases of `op`, which is a user's version of one of `LAYERS` under the same name."""
    layer = LAYERS[op._definition.name]
    sizes = tuple((rows, 1, 1, width) for rows, width in shapes or layer.shapes)
    for record in _record(op, layer, False), _record(te_ops.vjp(op), layer, True):
        record = dataclasses.replace(record, workloads=workloads(sizes, ("NHWC",)))
        for workload in record.workloads:
            label = f"{op_cases.shape_text(workload.size[::3])} {workload.dtype}"
            prepare = None if record.op is op else functools.partial(_backward, op)
            case = op_cases.from_workload(record, workload)
            yield dataclasses.replace(case, label=label, prepare=prepare)


def _backward(op: te_ops.Op, case: Case) -> Callable[[], list[np.ndarray]]:
    """The gradient as training runs it, with what the forward pass has saved."""
    import torch

    from te_ops.torch import wrap

    *inputs, dy = map(to_torch, case.inputs)
    y = wrap(op)(*(x.requires_grad_() for x in inputs))
    return lambda: [*map(from_torch, torch.autograd.grad(y, inputs, dy, retain_graph=True))]


def _record(op: te_ops.Op, layer: Layer, backward: bool) -> Record:
    def make(draw: Draw) -> Case:
        shape = draw.batch, draw.channels
        inputs = [draw.tensor(shape), *(draw.vector() for _ in range(layer.vectors))]
        return Case(*inputs, draw.tensor(shape)) if backward else Case(*inputs)

    def reference(*inputs: np.ndarray, **defaults: Any) -> tuple[np.ndarray, ...]:
        results = (layer.backward if backward else layer.forward)(*map(wide, inputs))
        return tuple(result.astype(x.dtype) for result, x in zip(results, inputs, strict=False))

    return Record(op, reference, make, reduces=layer.reduces)
