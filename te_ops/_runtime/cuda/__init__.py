"""Runs kernels on NVIDIA GPUs, through the driver alone: nothing here loads TVM."""
