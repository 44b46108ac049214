"""Random PyTorch programs with views and mutation, compiled and compared with eager PyTorch.

program.py     a program, as source that runs by itself
operations.py  the lines that one is drawn from
draw.py        from a seed to a program
compare.py     calls a program in several ways, and compares all that a caller can see
campaign.py    long runs, and shrinking
"""
