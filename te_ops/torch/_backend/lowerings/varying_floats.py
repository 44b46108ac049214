"""Python floats that change from call to call, such as a learning rate, as 0-d tensors.

After tracing, PyTorch makes such a float a tensor only where it is a plain operand of `+ - * /` or
a comparison. For any other use it compiles again for each value, and of `x.add(s, alpha=2)` it
loses the `alpha`. So each of these ops is traced on the tensor `1.0 * s`, which PyTorch gets right.

Eager's CUDA kernels read a 0-d tensor on the CPU as a number, so it goes the same way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import SymFloat, Tensor

from te_ops._torch_internals.backend import multiply_add
from te_ops.torch._backend.lowerings.copies import copy_strided
from te_ops.torch._backend.lowerings.creation import new_strides
from te_ops.torch._backend.lowerings.promotion import ALL, FLOATS, common_dtype, dtype_of
from te_ops.torch._backend.lowerings.table import aten, decomposes

_BOTH = ("cpu", "cuda")
#: PyTorch raises an error for a bound beyond the range of float16, so it must see the value.
_ROOMY = FLOATS - {"float16"}


def held(value: Any, device: torch.device) -> Tensor:
    return aten.scalar_tensor(1.0, dtype=torch.float64, device=device) * value


def _varying(*operands: Any) -> list[Any]:
    """Those that eager takes as numbers, and whose values the trace does not know."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    found: list[Any] = [x for x in operands if isinstance(x, SymFloat)]
    # Beside such an array a 0-d tensor has no more say in the result's dtype than a number has.
    if any(x.device.type == "cuda" and x.ndim and x.is_floating_point() for x in tensors):
        found += [
            x for x in tensors if x.device.type == "cpu" and not x.ndim and dtype_of(x) in ALL
        ]
    return found


def _is_among(x: Any, values: list[Any]) -> bool:
    return any(x is value for value in values)


def _on_tensors(
    ops: list[Any],
    formula: Callable[..., Tensor],
    takes: frozenset[str] = FLOATS,
    *,
    rounded_on: tuple[str, ...] = (),
) -> Callable[..., Any]:
    """The formula gets each number as a tensor, and all in the dtype that eager computes in.

    `rounded_on` names the devices on which eager first rounds the numbers to 16 bits.
    """

    @decomposes(*ops)
    def decomposition(*args: Any, **options: Any) -> Any:
        if not (numbers := _varying(*args, *options.values())):
            return NotImplemented
        tensors = [x for x in args if isinstance(x, Tensor) and not _is_among(x, numbers)]
        devices = {x.device for x in tensors}
        if len(devices) != 1 or not {*map(dtype_of, tensors)} <= ALL:
            return NotImplemented
        if (name := common_dtype(*tensors)) not in takes:
            return NotImplemented
        (device,) = devices
        dtype = getattr(torch, name) if name in FLOATS else torch.get_default_dtype()
        wide = torch.float64 if dtype == torch.float64 else torch.float32

        def convert(x: Any) -> Any:
            if x is None or _is_among(x, tensors):
                return x if x is None else x.to(dtype).to(wide)
            return held(x, device).to(dtype if device.type in rounded_on else wide).to(wide)

        result = formula(*map(convert, args), **{key: convert(x) for key, x in options.items()})
        return result if result.dtype == torch.bool else result.to(dtype)

    return decomposition


def _add(x: Tensor, y: Tensor, alpha: Tensor | None = None) -> Tensor:
    return x + y if alpha is None else x.addcmul(y, alpha)


def _sub(x: Tensor, y: Tensor, alpha: Tensor | None = None) -> Tensor:
    return x - y if alpha is None else x.addcmul(y, -alpha)


def _rsub(x: Tensor, y: Tensor, alpha: Tensor | None = None) -> Tensor:
    return _sub(y, x, alpha)


_on_tensors([aten.add.Tensor, aten.add.Scalar], _add, ALL, rounded_on=("cpu",))
_on_tensors([aten.sub.Tensor, aten.sub.Scalar], _sub, ALL, rounded_on=("cpu",))
_on_tensors([aten.rsub.Tensor, aten.rsub.Scalar], _rsub, ALL, rounded_on=("cpu",))
_on_tensors([aten.addcmul.default], lambda x, a, b, value=1: x.addcmul(a * value, b))
_on_tensors([aten.addcdiv.default], lambda x, a, b, value=1: x.addcdiv(a * value, b))
_on_tensors([multiply_add], multiply_add)
_on_tensors([aten.lerp.Scalar], torch.lerp)
for _op in (aten.clamp, aten.clamp_min, aten.clamp_max):
    _on_tensors([_op.default], _op.Tensor, _ROOMY, rounded_on=_BOTH)
for _op in (aten.lt, aten.le, aten.gt, aten.ge, aten.eq, aten.ne):
    _on_tensors([_op.Scalar], _op.Tensor, ALL, rounded_on=_BOTH)
_product = _on_tensors([], torch.mul, ALL)
_quotient = _on_tensors([], torch.div, ALL)


@decomposes(aten.mul.Tensor, aten.mul.Scalar)
def _mul(x: Any, y: Any) -> Any:
    is_like_held = isinstance(x, Tensor) and x.ndim == 0 and x.dtype == torch.float64
    if isinstance(x, SymFloat) or (is_like_held and isinstance(y, SymFloat)):
        return NotImplemented
    return _product(x, y)


@decomposes(aten.div.Tensor, aten.div.Scalar)
def _div(x: Any, y: Any) -> Any:
    if not isinstance(x, Tensor):
        return NotImplemented
    if x.is_cuda and _is_among(y, _varying(x, y)):
        return _product(x, 1 / (y.double() if isinstance(y, Tensor) else y))
    return _quotient(x, y)


@decomposes(aten.masked_fill.Scalar)
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Any:
    if not isinstance(value, SymFloat) or dtype_of(x) not in _ROOMY:
        return NotImplemented
    return x.masked_fill(mask, held(value, x.device).to(x.dtype))


@decomposes(aten.full.default)
def _full(size: Any, value: Any, *, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    if not isinstance(value, SymFloat) or device is None or options.get("pin_memory"):
        return NotImplemented
    if (dtype := dtype or torch.get_default_dtype()) not in [getattr(torch, d) for d in _ROOMY]:
        return NotImplemented
    return copy_strided(held(value, device), size, new_strides(size, range(len(size))), dtype=dtype)
