"""`wrap`: an op under PyTorch's autograd, tracers and compiler."""
