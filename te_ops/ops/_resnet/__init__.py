"""The fused kernels of a ResNet-50 training step."""
