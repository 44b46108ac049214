"""The table from ATen ops to TE, one family to a file. Importing it loads no TVM."""

from te_ops.torch._backend.lowerings import (  # noqa: F401
    creation,
    observers,
    pointwise,
    quantizers,
    reductions,
    views,
)
from te_ops.torch._backend.lowerings.table import DECOMPOSITIONS, LOWERINGS, Kind, Result

__all__ = ["DECOMPOSITIONS", "LOWERINGS", "Kind", "Result"]
