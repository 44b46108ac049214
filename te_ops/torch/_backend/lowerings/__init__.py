"""The table from ATen ops to TE, one family to a file. Importing it loads no TVM."""

from te_ops.torch._backend.lowerings import (  # noqa: F401
    activations,
    arithmetic,
    as_strided,
    average_pools,
    batch_norm,
    copies,
    creation,
    depthwise,
    foreach,
    functions,
    gathers,
    joins,
    learnable,
    losses,
    max_pools,
    norms,
    observers,
    pads,
    pointwise,
    quantized,
    quantizers,
    random,
    ranges,
    reductions,
    scatters,
    softmax,
    varying_floats,
    view_scatters,
    views,
    wrapped,
)
from te_ops.torch._backend.lowerings.table import DECOMPOSITIONS, LOWERINGS, Kind, Result

__all__ = ["DECOMPOSITIONS", "LOWERINGS", "Kind", "Result"]
