"""The benchmark: each op beside its peers and the memory roofline, in one run."""
