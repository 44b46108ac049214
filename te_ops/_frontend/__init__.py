"""From an op's Python function to a TE graph."""
