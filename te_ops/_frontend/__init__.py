"""The front end: traces an op's Python function into a TE graph.

`definition` reads the function's signature, and `tape.apply` runs it on TE tensors. While it runs,
`syntax` gives Python's operators NumPy's meaning, and `topi_repairs` replaces the TOPI functions
that give wrong results. `te_ops.lang` is the public layer above this package.
"""
