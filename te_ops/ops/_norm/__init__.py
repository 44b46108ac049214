"""Batch normalisation: the whole op, its parts, and the kernels of the PyTorch layers."""
