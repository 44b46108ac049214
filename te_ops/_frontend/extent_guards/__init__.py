"""Keeps an op's code from taking another branch for a run-time extent than for a fixed one.

Importing this patches TVM. The patches cost time, so only a trace with run-time extents does that.

    constants     an expression of run-time extents acts as a constant
    inspection    TVM's functions that look into an expression fix its extents
    topi_calls    so does a TOPI function, unless it has a rule
    topi_rules    those rules
    native_calls  and so does native code, such as `type`, of which only the guards learn
"""

from te_ops._frontend.extent_guards import inspection, topi_calls  # noqa: F401
