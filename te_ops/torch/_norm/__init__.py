"""Batch norm modules that stand in for PyTorch's."""
