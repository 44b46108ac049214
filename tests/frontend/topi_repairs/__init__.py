"""Every function of TOPI, in every dtype, against NumPy or PyTorch. See `sweep.py`."""
