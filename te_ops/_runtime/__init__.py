"""Checks arrays, and stores, loads and calls kernels. It never loads the compiler.

`cpu/` and `cuda/` each implement `device_interface.py`, and `devices.py` chooses between them.
"""
