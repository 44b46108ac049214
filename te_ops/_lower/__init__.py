"""Lowering: from a TE graph to loop nests, with every tensor inlined that need not be stored."""
