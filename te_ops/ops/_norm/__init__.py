"""Batch normalisation, whole and in pieces."""
