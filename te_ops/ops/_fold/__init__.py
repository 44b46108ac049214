"""Folding a batch norm into the convolution before it."""
