"""A kit that checks and times te-ops on a machine with a GPU, PyTorch and no network.

    pack.py     zips te-ops and `benchmarks` with saved kernels, or with the tests and scripts
    pieces.py   packs the compiler for the second kind, the whole kit
    unpack.py   the zip's __main__.py
    stages.py   reads the arguments, and runs each stage within the budget
    run.py      the stage for kernels: hands out the cases, and writes the report
    worker.py   measures cases in a process of its own, taking turns on the GPU
    kernels.py  builds a case in each configuration

A kit without the compiler has no TVM, typer or rich either.
"""

MANIFEST = "manifest.json"
