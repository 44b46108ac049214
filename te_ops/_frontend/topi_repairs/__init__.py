"""Repairs TOPI's own formulas while an op's function runs. Importing this installs the repairs.

A repair builds plain TE, so its gradient is derived and stock TVM can build it. Its result has the
dtype that TOPI gives.
"""

from te_ops._frontend.topi_repairs import (  # noqa: F401
    elementwise,
    moves,
    norms,
    pooling,
    refusals,
    resizing,
    scatters,
    signals,
    sorting,
    widening,
)
