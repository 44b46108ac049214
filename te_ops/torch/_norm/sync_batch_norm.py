"""Batch norm over the processes of a torch.distributed group."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from te_ops._errors import BadType, BadValue, naming
from te_ops.ops._core.checks import check_number
from te_ops.ops._norm.batch_norm import Gradients
from te_ops.ops._norm.pieces import Normalised
from te_ops.torch._core.eager import can_run_kernels, outside_graphs
from te_ops.torch._core.replacement import Replacement
from te_ops.torch._norm import sync_native
from te_ops.torch._norm.batch_norm import BatchNorm
from te_ops.torch._norm.sync_exchange import Processes, SyncArguments, Synchronised, gradients

if TYPE_CHECKING:  # A build without torch.distributed has no such class.
    from torch.distributed import ProcessGroup

_MAX_RANK = 5


def sync_batch_norm(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    *,
    group: "ProcessGroup | None" = None,
    layout: str = "NCHW",
    epsilon: float = 1e-5,
    momentum: float = 0.1,
) -> Normalised:
    """`ops.batch_norm` in training, where x is this process's shard of the batch.

    Every process of `group` (by default, all) must call it. Shards may be unequal or empty. No
    input is changed. Autograd differentiates y as `SyncBatchNorm` does; the other results have no
    gradient.
    """
    with naming("sync_batch_norm"):
        check_number(0, epsilon=epsilon)
        check_number(0, 1, momentum=momentum)
        (x,) = _channel_second(layout, x=x)
        _check_vectors(x, gamma=gamma, beta=beta, mean=mean, variance=variance)
        running = mean, variance, None, _rate(momentum, x)
        args = SyncArguments(Processes.of(group), float(epsilon), running, (None, None, None))
        results = outside_graphs(Synchronised.apply)(x, gamma, beta, args)
        y, batch_mean, batch_variance, new_mean, new_variance = results
        return Normalised(_in_layout(y, layout), new_mean, new_variance, batch_mean, batch_variance)


def sync_batch_norm_grad(
    dy: Tensor,
    x: Tensor,
    gamma: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    *,
    group: "ProcessGroup | None" = None,
    layout: str = "NCHW",
    epsilon: float = 1e-5,
) -> Gradients:
    """The gradient of `sync_batch_norm`'s y, given its `batch_mean` and `batch_variance`.

    dx is this shard's slice of the whole batch's. dgamma and dbeta are the whole batch's divided by
    the number of processes, and so the same in each. Autograd does not record the call.
    """
    with naming("sync_batch_norm_grad"), torch.no_grad():
        check_number(0, epsilon=epsilon)
        dy, x = _channel_second(layout, dy=dy, x=x)
        _check_vectors(x, gamma=gamma, mean=mean, variance=variance)
        processes = Processes.of(group)
        exchange = outside_graphs(gradients)
        dx, own, _, summed = exchange(dy, x, gamma, mean, variance, processes, float(epsilon))
        _, total, dot = summed / processes.size
        dgamma = dot * torch.rsqrt(variance.double() + epsilon)
        return Gradients(_in_layout(dx, layout), dgamma.to(own.dtype), total.to(own.dtype))


class SyncBatchNorm(BatchNorm):
    """`torch.nn.SyncBatchNorm` for the CPU as well as GPUs, with the same constructor.

    It is no subclass of PyTorch's, since DistributedDataParallel refuses those on the CPU.
    """

    stock = nn.SyncBatchNorm

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: "ProcessGroup | None" = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:  # Older versions of PyTorch have no such argument.
            self.register_parameter("bias", None)
        self.process_group = process_group
        type(self).take_over(self, layer_name="", skip_nonfinite=False)

    def reset_parameters(self) -> None:
        """The base class's method, which before PyTorch 2.12 fails if there is no bias."""
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1.0), (self.bias, 0.0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_group: "ProcessGroup | None" = None
    ) -> nn.Module:
        """PyTorch's function of this name, but it returns the model with layers of this class."""
        skipping = {
            name
            for name, layer in module.named_modules(remove_duplicate=False)
            if isinstance(layer, Replacement) and layer.skip_nonfinite
        }
        converted = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        for name, layer in converted.named_modules():
            if type(layer) is nn.SyncBatchNorm:
                cls.take_over(layer, name, name in skipping)
        return converted

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() > _MAX_RANK:
            return self.forward(input.flatten(2)).view(input.shape)
        if not self.training or (processes := Processes.of(self.process_group)).size == 1:
            return super().forward(input)
        self._check_input_dim(input)
        return outside_graphs(self._on_shard)(input, processes)

    def _on_shard(self, x: Tensor, processes: Processes) -> Tensor:
        weight, bias, state = self.tensors()
        args = SyncArguments(
            processes, self.eps, (*state, _rate(self.momentum, x)), state, self.skip_nonfinite
        )
        if not (can_run_kernels(x) and x.numel()):
            args = args._replace(kernels=sync_native)
        with naming("SyncBatchNorm"):
            return Synchronised.apply(x, weight, bias, args)[0]

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise BadValue(f"expected at least 2D input (got {input.dim()}D input)")
        if input.shape[1] != self.num_features:
            raise BadValue(f"expected {self.num_features} channels, got input size {input.shape}")


def _rate(momentum: float | None, x: Tensor) -> Tensor | None:
    return None if momentum is None else x.new_full((), momentum, dtype=torch.float64)


def _channel_second(layout: str, **tensors: Tensor) -> list[Tensor]:
    """Check the full-size inputs, and view them as PyTorch's layers expect them."""
    if not isinstance(layout, str) or layout.upper() not in ("NCHW", "NHWC"):
        raise BadValue(f"layout must be 'NCHW' or 'NHWC', got {layout!r}")
    _check_tensors(**tensors)
    (first, model), *_ = tensors.items()
    for name, tensor in tensors.items():
        if not 2 <= tensor.dim() <= _MAX_RANK:
            raise BadValue(f"{name} must have rank 2 to {_MAX_RANK}, got {tuple(tensor.shape)}")
        if tensor.shape != model.shape:
            raise BadValue(
                f"{name} must have the shape of {first}, {tuple(model.shape)}, "
                f"got {tuple(tensor.shape)}"
            )
    return [x.movedim(-1, 1) if layout.upper() == "NHWC" else x for x in tensors.values()]


def _in_layout(x: Tensor, layout: str) -> Tensor:
    return x.movedim(1, -1) if layout.upper() == "NHWC" else x


def _check_vectors(x: Tensor, **vectors: Any) -> None:
    """Checks the per-channel inputs before the collective, so that a bad call sends nothing."""
    given = {n: v for n, v in vectors.items() if v is not None or n not in ("gamma", "beta")}
    _check_tensors(**given)
    for name, vector in given.items():
        if vector.shape != x.shape[1:2]:
            raise BadValue(f"{name} must have shape ({x.shape[1]},), got {tuple(vector.shape)}")


def _check_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise BadType(f"{name} must be a floating-point torch.Tensor, got {found}")
