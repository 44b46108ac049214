"""Splits a training graph into forward and backward."""
