"""BatchNorm1d, 2d and 3d, with one kernel call in each direction.

On a small input the Python around the kernel decides the speed, so the usual call does little.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from te_ops._errors import BadValue, Unsupported
from te_ops._jit.op import Op
from te_ops._torch_internals import (
    CUDNN_BACKEND,
    BatchNormBase,
    buffers_of,
    check_input_dim,
    parameters_of,
    select_batch_norm_backend,
)
from te_ops.ops._norm.layer import batch_norm_backward, batch_norm_inference, batch_norm_training
from te_ops.torch._core.eager import (
    HALVES,
    can_run_kernels,
    constant,
    dense,
    direct_apply,
    is_in_a_format,
)
from te_ops.torch._core.replacement import Replacement
from te_ops.torch._norm.native import State, differentiable_gradients, native_forward

_UNTRACKED: State = (None, None, None)


class _Ops(NamedTuple):
    """The ops of a layer in one mode."""

    training: bool
    epsilon: float
    #: Returns y, then the mean and the variance that it used.
    forward: Op
    without_gradient: Op


@functools.lru_cache(maxsize=64)
def _ops(training: bool, epsilon: float, skip_nonfinite: bool) -> _Ops:
    if training:
        forward = batch_norm_training.bind(epsilon=epsilon, skip_nonfinite=skip_nonfinite)
        return _Ops(training, epsilon, forward, forward)
    inference = batch_norm_inference.bind(epsilon=epsilon)
    return _Ops(training, epsilon, inference.bind(keep=True), inference.bind(keep=False))


@functools.lru_cache(maxsize=64)
def _backward(training: bool, epsilon: float, wanted: tuple[bool, ...]) -> Op:
    return batch_norm_backward.bind(training=training, epsilon=epsilon, wanted=wanted)


def _in_output_layout(x: Tensor, weight: Tensor | None, bias: Tensor | None, ops: _Ops) -> Tensor:
    """x, laid out as PyTorch lays out its output, on which a later `view` depends."""
    if x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last):
        return x
    if x.is_cpu or is_in_a_format(x) or _goes_to_cudnn(x, weight, bias, ops):
        return dense(x)
    # PyTorch's own CUDA kernel keeps any order of the axes.
    return x if torch.ops.aten.is_non_overlapping_and_dense.default(x) else x.clone()


def _goes_to_cudnn(x: Tensor, weight: Tensor | None, bias: Tensor | None, ops: _Ops) -> bool:
    if weight is None or bias is None:
        return False
    # Of the running statistics it asks only whether they are there, and it takes no None.
    vectors = weight, bias, weight, bias
    return select_batch_norm_backend(x, *vectors, ops.training, ops.epsilon) == CUDNN_BACKEND


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        arguments: tuple[_Ops, Any, Any],
    ) -> Tensor:
        ops, rest, out = arguments
        laid_out = _in_output_layout(x, weight, bias, ops)
        y, mean, variance = ops.forward(laid_out, weight, bias, *rest, out=out)[:3]
        ctx.ops, ctx.strides = ops, y.stride()
        # A frozen layer is linear in x, so it has no need of x.
        needs_x = ops.training or ctx.needs_input_grad[1]
        ctx.save_for_backward(x if needs_x else None, weight, mean, variance)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance = ctx.saved_tensors
        training, epsilon = ctx.ops[:2]
        wanted = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled() or not can_run_kernels(dy):
            x = torch.zeros_like(dy) if x is None else x
            found = differentiable_gradients(dy, x, weight, mean, variance, epsilon, training)
            return *(g if want else None for g, want in zip(found, wanted, strict=True)), None
        if x is None:
            x = dy = dense(dy)
        elif not dy.stride() == x.stride() == ctx.strides:
            dy, x = dense(dy, x), dense(x)
        return *_backward(training, epsilon, wanted)(dy, x, weight, mean, variance), None


_normalise = direct_apply(_Normalise)


class BatchNorm(Replacement, BatchNormBase):
    """The base of the accelerated batch norms, which gives them their `forward`."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias, state = self.tensors()
        training = self.training or state[0] is None
        self._check_input(input, training)
        if not (can_run_kernels(input) and input.numel()):
            if torch.compiler.is_exporting() and self._has_stock_state(state):
                # Tools that rewrite an exported graph take the statistics from this call.
                return BatchNormBase.forward(self, input)
            return native_forward(self, input, weight, bias, state, training)

        ops = _ops(training, self.eps, self.skip_nonfinite)
        if training:
            rate = None if self.momentum is None else constant(float(self.momentum), input.device)
            rest, out = (*state, rate), (None, None, None, *state)
        else:
            rest, out = state[:2], None
            if state[0].requires_grad or state[1].requires_grad:  # PyTorch refuses their gradient.
                return native_forward(self, input, weight, bias, state, training)
        if torch.is_grad_enabled():
            return _normalise(input, weight, bias, (ops, rest, out))
        laid_out = _in_output_layout(input, weight, bias, ops)
        return ops.without_gradient(laid_out, weight, bias, *rest, out=out)[0]

    def tensors(self) -> tuple[Tensor | None, Tensor | None, State]:
        """The weight, the bias, and the running statistics that this call reads or updates."""
        parameters, buffers = parameters_of(self), buffers_of(self)
        try:
            weight, bias = parameters["weight"], parameters["bias"]
            state = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
        except KeyError:  # Pruning and the like keep them elsewhere. Attributes are slower.
            weight, bias = self.weight, self.bias
            state = self.running_mean, self.running_var, self.num_batches_tracked
        tracked = state[0] is not None and (self.track_running_stats or not self.training)
        return weight, bias, state if tracked else _UNTRACKED

    def _has_stock_state(self, state: State) -> bool:
        """Whether PyTorch's own forward, in one graph, updates the statistics as ours does."""
        wide = state[0] is not None and state[0].dtype not in HALVES
        return wide and self.momentum is not None and not self.skip_nonfinite

    def _check_input(self, x: Tensor, training: bool) -> None:
        check_input_dim(self, x)
        if x.is_quantized:
            raise Unsupported(
                f"the accelerated batch norm {self.layer_name!r} got a quantised tensor, since "
                "`convert` has passed over it; call te_ops.torch.restore(model) before `convert`"
            )
        if training and x.numel() == x.shape[1] != 0:
            raise BadValue(
                f"Expected more than 1 value per channel when training, got input size {x.shape}"
            )
        if self.eps < 0 or (training and self.eps == 0):
            raise BadValue(f"eps must be positive, or 0 in eval mode, got {self.eps}")


class BatchNorm1d(BatchNorm, nn.BatchNorm1d):
    stock = nn.BatchNorm1d


class BatchNorm2d(BatchNorm, nn.BatchNorm2d):
    stock = nn.BatchNorm2d


class BatchNorm3d(BatchNorm, nn.BatchNorm3d):
    stock = nn.BatchNorm3d
