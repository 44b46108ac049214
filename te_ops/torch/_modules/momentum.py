"""The momentum optimiser, with one pass over each parameter, and a few launches on a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from te_ops import ops
from te_ops._errors import BadValue, naming
from te_ops.ops._core.checks import check_flag, check_floats, check_number
from te_ops.ops._core.common import catalogue_op, compute_dtype, round_like, scalars, widen
from te_ops.torch._core.eager import outside_graphs
from te_ops.torch._modules.foreach import update_each


@catalogue_op
def momentum_step(
    var: Any,
    accum: Any,
    grad: Any,
    lr: Any,
    momentum: Any,
    scale: Any,
    decay: Any,
    *,
    nesterov: bool,
) -> tuple[Any, Any]:
    """`apply_momentum` on grad·scale + decay·var. A schedule may change all that is a tensor."""
    check_floats(var=var, accum=accum, grad=grad)
    dtype = compute_dtype(var)
    g = widen(grad) * scalars(dtype, gradient_scale=scale)[0]
    if decay is not None:
        g += widen(var) * scalars(dtype, weight_decay=decay)[0]
    new = ops.apply_momentum(widen(var), widen(accum), lr, g, momentum, use_nesterov=nesterov)
    return round_like(new.new_var, var), round_like(new.new_accum, var)


_STEPS = {nesterov: momentum_step.bind(nesterov=nesterov) for nesterov in (False, True)}


class Momentum(torch.optim.Optimizer):
    """SGD with momentum, on `ops.apply_momentum`. It shares checkpoints with `torch.optim.SGD`.

    g = grad·gradient_scale + weight_decay·p      buffer = buffer·momentum + g
    p −= lr·buffer,  or with `nesterov`  p −= lr·(g + buffer·momentum)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor,
        momentum: float = 0.9,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        gradient_scale: float = 1.0,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": 0, "nesterov": nesterov}
        defaults |= {"weight_decay": weight_decay, "gradient_scale": gradient_scale}
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # SGD's checkpoint has no gradient_scale, so each group keeps its own.
        before = getattr(self, "param_groups", state["param_groups"])
        for group, old in zip(state["param_groups"], before, strict=True):
            group.setdefault("gradient_scale", old["gradient_scale"])
            _check(group)
        super().__setstate__(state)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        outside_graphs(self._update)()
        return loss

    def _update(self) -> None:
        for group in self.param_groups:
            lr = group["lr"]
            if isinstance(lr, torch.Tensor) and lr.is_cpu:  # The parameters may be on a GPU.
                lr = lr.item()
            decay, rows = group["weight_decay"] or None, []
            for p in group["params"]:
                if (grad := p.grad) is None:
                    continue
                state = self.state[p]
                if (buffer := state.get("momentum_buffer")) is None:
                    buffer = state["momentum_buffer"] = torch.zeros_like(p)
                rows.append((p, buffer, grad if grad.layout is torch.strided else grad.to_dense()))
            settings = lr, group["momentum"], group["gradient_scale"], decay
            update_each(_STEPS[group["nesterov"]], rows, settings, updated=2)


def _check(group: dict[str, Any]) -> None:
    with naming("Momentum"):
        if not isinstance(group.get("lr"), torch.Tensor):
            check_number(0, lr=group.get("lr"))
        check_number(0, momentum=group.get("momentum"), weight_decay=group.get("weight_decay"))
        check_number(gradient_scale=group["gradient_scale"])
        check_flag(nesterov=group.get("nesterov"))
        for name in ("dampening", "maximize"):
            if group.get(name):
                raise BadValue(f"SGD's {name} is not supported, got {group[name]!r}")
