"""Fake quantisation, as TensorFlow, MindSpore, PaddlePaddle and PyTorch define it."""
