"""Random TOPI programs, and the checks that each must pass.

ranges.py      the values that an element may take, and arithmetic on such ranges
operations.py  each operation in TOPI, in NumPy and in PyTorch
program.py     a program as plain data, whose repr can be pasted into a test
strategies.py  draws programs
moves.py       the steps that it draws from
syntax.py      further operations and steps, written as for NumPy
scatters.py    gathers and scatters
resizing.py    lets a program follow its first input's shape, and draws other shapes
variants.py    compiles one with run-time extents, and runs it at each of those shapes
cpu.py         runs one between guard pages and between rows, under a drawn configuration
cuda.py        runs one on the emulated device
arm.py         runs one on an emulated AArch64 CPU
gradients.py   what PyTorch says its gradients are
trials.py      the kinds of trial, made of those parts
campaign.py    long runs, in batches, with a tally
"""
