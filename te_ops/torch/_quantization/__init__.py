"""Accelerated versions of the modules of `torch.ao.quantization`."""
