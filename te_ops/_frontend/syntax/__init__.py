"""Gives Python's syntax NumPy's meaning on TE values, in the code of an op that is being traced.

In TE `x == 1` tests identity, `/` on unsigned integers is C's, and there is no `x > 0`. Its classes
cannot be replaced, since TOPI makes their instances, so their methods are patched. Calls from TVM's
code, from this package and from outside a trace still reach the stock method.

The patched methods keep two rules. An operator always computes on elements. A value that depends on
data or on an index has no truth value, so Python cannot branch on it.

    install      patches TVM's classes, when imported
    operands     what may be an operand, and how operands broadcast
    arithmetic   the arithmetic and bitwise operators
    flooring     `%` and `//` on floats
    comparisons  comparisons and truth tests
    indexing     subscripts
    methods      reshapes, casts and reductions
    properties   `shape` and `dtype`
    stable       the numerically stable functions of `te_ops.lang`
"""
