"""The schedule rules for CUDA. Each step becomes one kernel launch.

A packet is one vectorised load or store of up to 16 bytes. A team is the threads that share one
result of a reduction.
"""
