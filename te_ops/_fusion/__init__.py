"""Fusion: merges an op's loop nests, so that it takes the fewest passes over memory."""
