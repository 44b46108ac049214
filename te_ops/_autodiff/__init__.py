"""Reverse-mode differentiation, from a TE graph to a TE graph.

`backward` walks the graph. At a `stage` it applies the table in `derivatives`, and hands what
reaches each load to `transpose`, which solves the load's `indices` and builds the `sums`. At the
boundary of an op with a rule it calls the `bprop`.

`saving` chooses what a forward pass keeps for that gradient, and `cut` makes the gradient read it.
"""
