"""Extents that are known only at run time.

size.py          `Size`, a polynomial in named extents, and what can be proved about one
assumptions.py   what a compile has assumed about the extents, which a call must then check
encoding.py      both as JSON, for saved kernels
"""
