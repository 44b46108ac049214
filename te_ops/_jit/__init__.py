"""The callable op, which finds its kernel in memory or on disk, or else has it compiled."""
