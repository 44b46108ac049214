"""Shared by every op of the catalogue: helpers, argument checks, samples and records."""
