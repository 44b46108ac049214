"""Non-maximum suppression, and what cannot run at all."""

from typing import Any

from te_ops._errors import Unsupported
from te_ops._topi.routing import Stock, repairs


@repairs("gpu.sort", "gpu.argsort", "gpu.topk", "gpu.cumsum", "gpu.cumprod", "gpu.searchsorted")
@repairs("gpu.scatter_elements", "gpu.scatter_nd")
def _with_own_threads(stock: Stock, *arguments: Any) -> Any:
    raise Unsupported(f"it binds GPU threads of its own; use topi.{stock.__name__}")
