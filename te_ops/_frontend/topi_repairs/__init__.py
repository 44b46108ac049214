"""Repairs: replacements for the TOPI functions that give wrong results, used during a trace.

Importing this installs them. A repair builds plain TE, so its gradient is derived and stock TVM can
build it. Its result has the dtype that TOPI gives.
"""

from te_ops._frontend.topi_repairs import (  # noqa: F401
    elementwise,
    moves,
    norms,
    pooling,
    refusals,
    resizing,
    scans,
    scatters,
    signals,
    sorting,
    widening,
)
