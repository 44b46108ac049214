"""The `quantized_decomposed` ops, which a converted model holds.

They are Python functions of ATen ops, behind a boundary that tracing stops at. torchao's own custom
ops have no such boundary.
"""

from typing import Any

import torch

from te_ops._torch_internals import quantized_decomposed_kernel
from te_ops.torch._backend.lowerings.table import decomposes

for _name in (
    *("quantize_per_tensor", "quantize_per_channel", "quantize_per_token"),
    *("dequantize_per_tensor", "dequantize_per_channel", "dequantize_per_token"),
    "dequantize_per_channel_group",
):
    _kernel = quantized_decomposed_kernel(_name)
    decomposes(getattr(torch.ops.quantized_decomposed, _name).default)(_kernel)


def _trace_with_tensors(name: str) -> None:
    """This overload reads its scale and zero point into Python. 0-d tensors promote as those do."""

    @decomposes(getattr(torch.ops.quantized_decomposed, name).tensor)
    def traced(x: Any, scale: Any, zero_point: Any, *rest: Any, **options: Any) -> Any:
        is_narrow = options.get("out_dtype") not in (None, torch.float32)
        if x.ndim == 0 or is_narrow or scale.numel() != 1 or zero_point.numel() != 1:
            return NotImplemented
        grid = scale.double().reshape(()), zero_point.reshape(())
        return quantized_decomposed_kernel(name)(x, *grid, *rest, **options)


_trace_with_tensors("quantize_per_tensor")
_trace_with_tensors("dequantize_per_tensor")
