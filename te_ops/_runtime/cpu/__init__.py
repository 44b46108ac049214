"""Runs kernels on this machine's CPU: links their code, and gives it threads and memory."""
