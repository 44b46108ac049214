"""The momentum optimiser."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from te_ops._errors import Unsupported
from te_ops.ops._core.checks import check_flag, check_floats, check_number
from te_ops.ops._core.common import catalogue_op, compute_dtype, number, round_like, scalars, widen
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.reference import wide
from te_ops.ops._core.samples import Case, Draw, workloads

if TYPE_CHECKING:
    from tvm.te import Tensor


class MomentumStep(NamedTuple):
    new_var: Tensor
    new_accum: Tensor


@catalogue_op
def apply_momentum(
    var: Tensor,
    accum: Tensor,
    lr: Tensor,
    grad: Tensor,
    momentum: Tensor,
    *,
    use_nesterov: bool = False,
    gradient_scale: float = 1.0,
    use_locking: bool = False,
) -> MomentumStep:
    """One step of SGD with momentum. Pass `out=(var, accum)` to update both in place.

        g = grad·gradient_scale      new_accum = accum·momentum + g

        plain:     new_var = var − new_accum·lr
        Nesterov:  new_var = var − (g + new_accum·momentum)·lr

    `lr` and `momentum` have one element, which is read at run time. The scale multiplies, so a
    loss scale of 1024 is undone by 1/1024. `use_locking` has no effect. The op has no gradient:
    asking for one is an error.
    """
    check_flag(use_nesterov=use_nesterov, use_locking=use_locking)
    check_number(gradient_scale=gradient_scale)
    check_floats(var=var, accum=accum, grad=grad)
    lr, momentum = scalars(compute_dtype(var), lr=lr, momentum=momentum)
    g = widen(grad) * number(gradient_scale, lr)
    velocity = widen(accum) * momentum + g
    direction = g + velocity * momentum if use_nesterov else velocity
    return MomentumStep(round_like(widen(var) - direction * lr, var), round_like(velocity, var))


@apply_momentum.bprop
def _no_gradient(*inputs: Tensor, **keywords: Any) -> NoReturn:
    raise Unsupported(
        "apply_momentum updates state and has no gradient; "
        "pass None as the cotangent of its outputs, or put stop_gradient around them"
    )


def _case(draw: Draw, shape: tuple[int, ...] | None = None, **attributes: Any) -> Case:
    var, accum, grad = (draw.tensor(shape) for _ in range(3))
    return Case(var, accum, draw.scalar(0.1), grad, draw.scalar(0.9), **attributes)


@record(
    apply_momentum,
    _case,
    samples=lambda draw: [_case(draw, use_nesterov=True, gradient_scale=0.25), _case(draw, ())],
    invalid=[
        Invalid("lr", np.ones((1, 1, 1), "float32")),
        Invalid("grad", lambda grad: grad[0]),
        Invalid("accum", lambda accum: accum.astype("float16")),
        Invalid("gradient_scale", float("inf")),
    ],
    workloads=workloads(layouts=("NHWC",)),
)
def _reference(
    *inputs: np.ndarray, use_nesterov: bool, gradient_scale: float, use_locking: bool
) -> Any:
    var, accum, lr, grad, momentum = map(wide, inputs)
    lr, momentum = lr.reshape(()), momentum.reshape(())
    g = grad * gradient_scale
    accum = accum * momentum + g
    var = var - (g * lr + (accum * momentum) * lr if use_nesterov else accum * lr)
    return var.astype(inputs[0].dtype), accum.astype(inputs[0].dtype)
