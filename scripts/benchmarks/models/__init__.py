"""Whole models from transformers, under eager PyTorch, Inductor and our torch.compile back end."""
