"""Object code for a CPU, and the glue in LLVM IR that calls it."""
