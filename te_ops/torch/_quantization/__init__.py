"""What stands in for the modules of `torch.ao.quantization`."""
