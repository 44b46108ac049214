"""Constructs that TE lacks, encoded so that they survive in a TE graph.

Scalar markers are calls of the intrinsics that `_intrinsics.py` registers under these names.
Row primitives are `te.extern` ops that carry one of the tags below.
"""

EXACT = "te_ops.exact"
STOP_GRADIENT = "te_ops.stop_gradient"

SELECT_LARGEST = "te_ops.select_largest"
SCATTER_ROWS = "te_ops.scatter_rows"
