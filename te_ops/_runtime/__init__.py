"""Checks arrays, and stores, loads and calls kernels. Never loads the compiler."""
