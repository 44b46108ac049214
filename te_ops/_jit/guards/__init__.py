"""Guards: what a trace read of Python's state, and the check that all of it is still the same."""
