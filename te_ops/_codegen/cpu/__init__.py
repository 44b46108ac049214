"""The CPU backend: object code from LLVM, and the glue in LLVM IR that calls it."""
