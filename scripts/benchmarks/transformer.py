"""The memory-bound parts of a transformer's training step: the examples, beside PyTorch."""

import functools
import itertools
import runpy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import te_ops
from te_ops._bench.figures import OURS
from te_ops.torch import wrap

_EXAMPLES = Path(__file__).parents[2] / "examples"
#: The largest root-mean-square error of a result, as a share of its root mean square.
_OUR_ERROR, _PEER_ERROR = {torch.float32: 1e-5, torch.bfloat16: 4e-3}, 0.02
_DROPPED = 0.1
_ADAMW: dict[str, Any] = {"betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}

Results = Sequence[Tensor]
Step = Callable[[], Results]


class Model(NamedTuple):
    """The defaults are the sizes of TinyLlama 1.1B."""

    batch: int = 2
    length: int = 2048
    width: int = 2048
    heads: int = 32
    hidden: int = 5632
    vocabulary: int = 32000
    #: For group norm: those of the first block of Stable Diffusion's U-Net.
    images: tuple[int, int, int, int] = (8, 320, 64, 64)


class Case(NamedTuple):
    shape: Sequence[int]
    #: What is timed, by contender.
    steps: dict[str, Step]
    #: What a step's first results should be, in float32. It is shown them, to learn a random mask.
    reference: Callable[[Results], Results]


def errors(case: Case) -> dict[str, float]:
    """Run each step for the first time, and find the error of its worst result."""
    return {name: _error(step(), case) for name, step in case.steps.items()}


def is_right(contender: str, error: float, dtype: torch.dtype) -> bool:
    return error <= (_OUR_ERROR[dtype] if contender == OURS else _PEER_ERROR)


def _error(results: Results, case: Case) -> float:
    pairs = zip(results, case.reference(results), strict=True)
    with torch.no_grad():
        return float(torch.stack([_distance(*pair) for pair in pairs]).max())


def _distance(found: Tensor, expected: Tensor) -> Tensor:
    torch.testing.assert_close(found.shape, expected.shape)
    return (found - expected).square_().sum().sqrt() / expected.square().sum().sqrt()


@functools.cache
def _example(name: str) -> Any:
    return runpy.run_path(str(_EXAMPLES / f"{name}.py"))[name]


def _compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    # Without a reset, a function that has met other cases would first try their guards.
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, **options)


def _leaves(dtype: torch.dtype, *shapes: Sequence[int]) -> Iterator[Tensor]:
    return (torch.randn(shape).to(dtype).requires_grad_() for shape in shapes)


def _forward_and_backward(function: Callable[..., Tensor], dy: Tensor, *inputs: Tensor) -> Results:
    y = function(*inputs)
    return y.detach(), *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy)


def _in_float32(function: Callable[..., Tensor], *tensors: Tensor) -> Results:
    wide = (
        x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in tensors
    )
    return _forward_and_backward(function, *wide)


def _contenders(op: te_ops.Op, formula: Callable[..., Tensor]) -> dict[str, Callable[..., Tensor]]:
    return {OURS: wrap(op), "eager": formula, "compile": _compiled(formula, fullgraph=True)}


def _layer(op: te_ops.Op, formula: Callable[..., Tensor], dy: Tensor, *inputs: Tensor) -> Case:
    steps: dict[str, Step] = {
        name: functools.partial(_forward_and_backward, function, dy, *inputs)
        for name, function in _contenders(op, formula).items()
    }
    expected = functools.cache(lambda: _in_float32(formula, dy, *inputs))
    return Case(inputs[0].shape, steps, lambda results: expected())


def rms_norm(model: Model, dtype: torch.dtype) -> Case:
    shape = model.batch, model.length, model.width
    dy, x, gain = _leaves(dtype, shape, shape, [model.width])

    def formula(x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x, gain.shape, gain, 1e-6)

    return _layer(_example("rms_norm"), formula, dy.detach(), x, gain)


def swiglu(model: Model, dtype: torch.dtype) -> Case:
    """On one sequence."""
    dy, packed = _leaves(dtype, (model.length, model.hidden), (model.length, 2 * model.hidden))

    def formula(packed: Tensor) -> Tensor:
        gate, up = packed.chunk(2, -1)
        return F.silu(gate) * up

    return _layer(_example("swiglu"), formula, dy.detach(), packed)


def softmax(model: Model, dtype: torch.dtype) -> Case:
    """On the scores of two heads."""
    dy, x = _leaves(dtype, *[(2, model.length, model.length)] * 2)
    return _layer(_example("softmax"), lambda x: F.softmax(x, -1), dy.detach(), x)


def group_norm(model: Model, dtype: torch.dtype) -> Case:
    channels = model.images[1]
    dy, x, gamma, beta = _leaves(dtype, model.images, model.images, [channels], [channels])

    def formula(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        return F.group_norm(x, 32, gamma, beta)

    return _layer(_example("group_norm"), formula, dy.detach(), x, gamma, beta)


def rope(model: Model, dtype: torch.dtype) -> Case:
    half = model.width // model.heads // 2
    dy, x = _leaves(dtype, *[(model.batch, model.length, model.heads, 2 * half)] * 2)
    angles = torch.arange(model.length)[:, None] * 10_000 ** -(torch.arange(half) / half)

    def formula(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        (real, imaginary), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
        return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)

    tables = angles.cos().to(dtype), angles.sin().to(dtype)
    return _layer(_example("rope"), formula, dy.detach(), x, *tables)


def cross_entropy(model: Model, dtype: torch.dtype) -> Case:
    """On one sequence, since eager mode holds four tensors of the logits' size."""
    (logits,) = _leaves(dtype, (model.length, model.vocabulary))
    labels = torch.randint(model.vocabulary, (model.length,))
    labels[: model.length // 16] = -100  # The prompt.

    def formula(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels).float()

    return _layer(_example("cross_entropy"), formula, torch.ones(()), logits, labels)


def _embed(table: Tensor, tokens: Tensor) -> Tensor:
    return F.embedding(tokens, table)


def _embedding_arguments(model: Model, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens follow Zipf's law, as a text's do."""
    shape = model.batch, model.length
    dy, table = _leaves(dtype, (*shape, model.width), (model.vocabulary, model.width))
    weights = 1 / torch.arange(1, model.vocabulary + 1)
    tokens = torch.multinomial(weights.expand(model.batch, -1), model.length, replacement=True)
    return dy.detach(), table, tokens


def embedding(model: Model, dtype: torch.dtype) -> Case:
    return _layer(_example("embedding"), _embed, *_embedding_arguments(model, dtype))


def embedding_grad(model: Model, dtype: torch.dtype) -> Case:
    dy, table, tokens = _embedding_arguments(model, dtype)
    steps: dict[str, Step] = {
        name: functools.partial(torch.autograd.grad, f(table, tokens), table, dy, retain_graph=True)
        for name, f in _contenders(_example("embedding"), _embed).items()
    }
    return Case(table.shape, steps, lambda results: _in_float32(_embed, dy, table, tokens)[1:])


def dropout_add_norm(model: Model, dtype: torch.dtype) -> Case:
    shape = model.batch, model.length, model.width
    dy, *inputs = _leaves(dtype, shape, shape, shape, [model.width], [model.width])
    arguments = dy.detach(), *inputs, torch.tensor(42)

    def norm(x: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        return F.layer_norm(x + residual, gamma.shape, gamma, beta)

    def formula(x: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor, seed: Tensor) -> Tensor:
        return norm(F.dropout(x, _DROPPED), residual, gamma, beta)

    def reference(results: Results) -> Results:
        """Each contender has its own mask, which shows in the gradient of x."""
        kept = results[1] != 0
        deviation = (_DROPPED / kept.numel()) ** 0.5
        torch.testing.assert_close(
            1 - kept.float().mean().item(), _DROPPED, rtol=0, atol=6 * deviation
        )
        return _in_float32(lambda x, *rest: norm(x * kept / (1 - _DROPPED), *rest), *arguments[:-1])

    op = _example("dropout_add_norm").bind(p=_DROPPED)
    return _layer(op, formula, *arguments)._replace(reference=reference)


def adamw(model: Model, dtype: torch.dtype) -> Case:
    """One matrix of a feed-forward block. The weights are small, so that a step shows in them."""
    start, grad = (torch.randn(model.hidden, model.width).div_(50).to(dtype) for _ in range(2))
    op, lr, counts = _example("adamw"), 1e-3, itertools.count(1)
    state = start.clone(), torch.zeros_like(start), torch.zeros_like(start)
    settings = lr, *_ADAMW["betas"], _ADAMW["eps"], _ADAMW["weight_decay"]

    def step_of(dtype: torch.dtype, compiled: bool = False, **options: Any) -> Step:
        weight = start.to(dtype, copy=True)
        weight.grad = grad.to(dtype)
        optimiser = torch.optim.AdamW([weight], lr, **_ADAMW, **options)
        update = _compiled(optimiser.step) if compiled else optimiser.step

        def step() -> Results:
            update()
            return weight, optimiser.state[weight]["exp_avg"], optimiser.state[weight]["exp_avg_sq"]

        return step

    steps = {
        OURS: lambda: op(*state, grad, next(counts), *settings, out=state),
        "eager": step_of(dtype),
        "compile": step_of(dtype, compiled=True),
        "fused": step_of(dtype, fused=True),
    }
    return Case(start.shape, steps, lambda results: step_of(torch.float32)())


@te_ops.op
def _cumsum(x: Any, *, axis: int) -> Any:
    return x.cumsum(axis)


def cumsum(model: Model, dtype: torch.dtype, axis: int) -> Case:
    dy, x = _leaves(dtype, *[(model.batch * model.length, model.width)] * 2)
    return _layer(_cumsum.bind(axis=axis), lambda x: x.cumsum(axis), dy.detach(), x)


_Maker = Callable[[Model, torch.dtype], Case]
EXAMPLES: dict[str, _Maker] = {
    make.__name__: make
    for make in (rms_norm, rope, cross_entropy, embedding, dropout_add_norm, adamw)
}
CASES: dict[str, _Maker] = EXAMPLES | {
    **{make.__name__: make for make in (swiglu, softmax, group_norm)},
    "embedding_grad": embedding_grad,
    "cumsum_last": functools.partial(cumsum, axis=-1),
    "cumsum_first": functools.partial(cumsum, axis=0),
}
