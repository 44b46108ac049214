"""Layer norm, softmax and swish as PyTorch's and JAX's own ops, with their own backward.

In a backward case the peer's forward runs first, untimed, and the peer keeps what it likes of it.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from te_ops._bench.peers import Compiled, Eager, Jax, to_torch
from te_ops._bench.peers.arrays import Array
from te_ops.ops._core.record import Record
from te_ops.ops._core.samples import Case


def _layer(record: Record) -> tuple[str, bool]:
    """The layer's name, and whether the record is of its gradient."""
    return record.name.removeprefix("vjp(").removesuffix(")"), record.name.startswith("vjp(")


class EagerLayers(Eager):
    def covers(self, record: Record) -> bool:
        return True

    def prepare(self, record: Record, case: Case) -> Callable[[], Any]:
        import torch
        from torch.nn import functional

        layers: dict[str, Callable[..., Array]] = {
            "layer_norm": lambda x, gamma, beta: functional.layer_norm(x, gamma.shape, gamma, beta),
            "softmax": lambda x: functional.softmax(x, -1),
            "swish": lambda x: functional.silu(x),
        }
        name, backward = _layer(record)
        if not backward:
            return self._bind(layers[name], list(case.inputs))
        *inputs, dy = map(to_torch, case.inputs)
        y = self._compile(layers[name])(*(x.requires_grad_() for x in inputs))
        return functools.partial(torch.autograd.grad, y, inputs, dy, retain_graph=True)


class CompiledLayers(EagerLayers, Compiled):
    def __init__(self) -> None:
        import torch._functorch.config

        super().__init__()
        # A backward that wrote over what the forward saved could run only once.
        torch._functorch.config.donated_buffer = False


class JaxLayers(Jax):
    def covers(self, record: Record) -> bool:
        return True

    def prepare(self, record: Record, case: Case) -> Callable[[], Any]:
        import jax

        layers: dict[str, Callable[..., Array]] = {
            "layer_norm": lambda x, gamma, beta: jax.nn.standardize(x) * gamma + beta,
            "softmax": jax.nn.softmax,
            "swish": jax.nn.silu,
        }
        name, backward = _layer(record)

        def forward(x: Array, *rest: Array) -> Array:
            return layers[name](self.xp.widen(x), *rest).astype(x.dtype)

        inputs = list(case.inputs)
        return self._backward(forward, inputs) if backward else self._bind(forward, inputs)

    def _backward(self, forward: Callable[..., Any], inputs: list[np.ndarray]) -> Callable[[], Any]:
        import jax

        pullback = jax.jit(lambda *arrays: jax.vjp(forward, *arrays)[1])(*inputs[:-1])
        jitted, dy = jax.jit(lambda pullback, dy: pullback(dy)), jax.device_put(inputs[-1])
        return lambda: jax.block_until_ready(jitted(pullback, dy))


class RecomputingJaxLayers(JaxLayers):
    """JAX with a backward that recomputes. By default it saves large arrays."""

    name = "jax-remat"

    def covers(self, record: Record) -> bool:
        return _layer(record)[1]

    def _backward(self, forward: Callable[..., Any], inputs: list[np.ndarray]) -> Callable[[], Any]:
        import jax

        return self._bind(lambda *arrays: jax.vjp(forward, *arrays[:-1])[1](arrays[-1]), inputs)


LAYER_PEERS = (EagerLayers, CompiledLayers, JaxLayers, RecomputingJaxLayers)
