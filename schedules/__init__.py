"""The schedule rules: they turn fused stages into steps, and steps into TIR.

A rule matches a pattern of loops and accesses, never an op's name. `cpu/scheduler.py` and
`cuda/scheduler.py` choose the rules; the files here are what both targets share.
"""
