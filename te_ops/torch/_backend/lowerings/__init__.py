"""The table from ATen ops to TE, one family to a file. Importing it loads no TVM."""

from te_ops.torch._backend.lowerings import (  # noqa: F401
    batch_norm,
    creation,
    foreach,
    gathers,
    joins,
    losses,
    norms,
    observers,
    pads,
    pointwise,
    quantizers,
    learnable,
    quantized,
    random,
    reductions,
    scatters,
    softmax,
    view_scatters,
    views,
    wrapped,
)
from te_ops.torch._backend.lowerings.table import DECOMPOSITIONS, LOWERINGS, Kind, Result

__all__ = ["DECOMPOSITIONS", "LOWERINGS", "Kind", "Result"]
