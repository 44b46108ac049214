"""Runs fused graphs as CUDA graphs, for `mode="reduce-overhead"`."""
