"""Whole training steps in PyTorch, with and without `accelerate`, beside compiled PT2E."""
