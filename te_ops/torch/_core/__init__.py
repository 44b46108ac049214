"""What the modules and the autograd bridge share."""
