"""The back end of torch.compile. It fuses a graph's memory-bound ops into regions, or kernels."""
