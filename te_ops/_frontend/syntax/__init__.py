"""Gives Python's syntax NumPy's meaning on TE values, in the code of an op that is being traced.

TE takes `x == 1` for a question of identity, `/` on unsigned integers for C's, and has no `x > 0`.
Its classes cannot be replaced, since TOPI makes their instances, so `install.py` puts a gate before
each of their methods. TVM's own code, this package's, and all code outside a trace pass through to
the stock method.

Two rules hold behind the gate. An operator computes on elements, whoever calls it. A value that
depends on data or on an index has no truth, so Python cannot branch on it.

operands.py     what may be an operand, and how operands broadcast
arithmetic.py   the arithmetic and bitwise operators
comparisons.py  comparisons, and truth
indexing.py     subscripts
methods.py      reshapes, casts and reductions
properties.py   `shape` and `dtype`
stable.py       the functions of `te_ops.lang` that plain formulas get wrong
"""
