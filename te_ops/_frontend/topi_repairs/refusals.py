"""Errors for the TOPI functions that te-ops cannot compile."""

from typing import Any

from te_ops._errors import Unsupported
from te_ops._frontend.topi_repairs.routing import Stock, repairs


@repairs("gpu.sort", "gpu.argsort", "gpu.topk", "gpu.cumsum", "gpu.cumprod", "gpu.searchsorted")
@repairs("gpu.scatter_elements", "gpu.scatter_nd")
def _with_own_threads(stock: Stock, *arguments: Any) -> Any:
    raise Unsupported(f"it binds GPU threads of its own; use topi.{stock.__name__}")


@repairs("nn.dense_pack", "sparse_reshape")
@repairs("nn.conv2d_winograd_weight_transform", "nn.conv3d_winograd_weight_transform")
@repairs("nn.conv2d_winograd_nhwc_without_weight_transform")
def _broken(stock: Stock, *arguments: Any) -> Any:
    raise Unsupported("TVM 0.27 cannot build it")
