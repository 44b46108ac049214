"""Markers: names under which constructs that TE lacks are encoded in a TE graph.

Scalar markers are calls of the intrinsics that `intrinsics.py` registers under these names.
Scans and row primitives are `te.extern` ops that carry one of the tags below.
"""

EXACT = "te_ops.exact"
STOP_GRADIENT = "te_ops.stop_gradient"
#: Has the value of its first operand, and the derivative of its second.
WITH_SLOPE_OF = "te_ops.with_slope_of"
#: Its first operand computes its second, a run-time extent, to the power of its third. That is
#: Python's `**` once both are rounded to float32, but may differ from it in float64.
ROOT_OF_EXTENT = "te_ops.root_of_extent"
#: A uniform float32, of three int64s: the seed, the stream and the position.
RANDOM = "te_ops.random"

#: An attribute of a reduction that `scatter.py` has made.
SCATTER = "te_ops.scatter"
#: The tag of an elementwise stage that is stored, however its readers could inline it.
STORED = "te_ops.stored"

SCAN = "te_ops.scan"
SELECT_LARGEST = "te_ops.select_largest"
SCATTER_ROWS = "te_ops.scatter_rows"
