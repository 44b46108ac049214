"""Runs the compiler: trace, fuse, schedule, generate code."""
