"""Modules and an optimiser that PyTorch has no counterpart of."""
