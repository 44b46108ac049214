"""The types that the compiler's passes share: expressions, indices, loop nests and graphs."""
