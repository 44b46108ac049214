"""Guards: checks that the Python state which an op's trace read has not changed since.

As in TorchDynamo, a kernel is reused only while its guards hold; otherwise the op is traced again.
Unlike Dynamo, this does not interpret bytecode. The op's function runs in CPython, and its code is
*followed*: a hook sees each instruction just before it runs, and logs what that will read or write.
A read that no guard can cover, such as `time.time()`, is *unguarded*, and draws a warning.

    recorder      the entry point: follows a trace and returns its guards
    hooks         the hooks, on `sys.monitoring` or `sys.settrace`
    packages      which modules are followed and which are skipped
    instructions  what each bytecode instruction reads and writes
    frames        an instruction's operands, from CPython's value stack
    objects       the guards for a read of a variable, an attribute or an item
    calls         the guards for a call of code that is not followed
    access_log    the reads and writes so far, which become guards at the end
    lifetimes     which objects die with the trace, and so need no guard
    check         the compiled check that each call runs
"""
