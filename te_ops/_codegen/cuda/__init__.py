"""The CUDA backend: CUDA C++, and the launches that run it."""
