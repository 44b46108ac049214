"""Gets object code out of LLVM, which writes only to files, and ends the process if it cannot.

The files are therefore in memory: a full disk does not reach them, and a kill leaves none behind.
"""

import contextlib
import os
import resource
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from te_ops import _libraries
from te_ops._errors import BadFile

_OPEN_FILES = Path("/proc/self/fd")
#: Object code is smaller than its IR, but for the headers and tables of a small file.
_HEADERS_BYTES = 64 * 1024


def object_code(module: Any, source: str) -> bytes:
    """The object code of a TVM module of kind `llvm`, whose IR is `source`."""
    with _scratch(len(source) + _HEADERS_BYTES) as path:
        module.write_to_file(str(path), "o")
        return path.read_bytes()


def assemble(source: str) -> bytes:
    """The object code of some LLVM IR."""
    return object_code(llvm_module(source), source)


def llvm_module(source: str) -> Any:
    """TVM's module of some LLVM IR, which is not optimised further."""
    load = _libraries.import_compiler().get_global_func("ffi.Module.load_from_file.ll")
    text = f'source_filename = "te_ops"\n{source}'.encode()  # The path differs from run to run.
    with _scratch(len(text)) as path:
        path.write_bytes(text)
        return load(str(path), "ll")


@contextlib.contextmanager
def _scratch(most_bytes: int) -> Iterator[Path]:
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)  # It binds files in memory too.
    if limit != resource.RLIM_INFINITY and limit < most_bytes:
        raise BadFile(
            f"the compiler needs to write files of up to {most_bytes} bytes, "
            f"and this process's limit (`ulimit -f`) is {limit}"
        )
    if hasattr(os, "memfd_create") and _OPEN_FILES.is_dir():
        with open(os.memfd_create("te-ops"), "rb") as memory:
            yield _OPEN_FILES / str(memory.fileno())
    else:
        with tempfile.NamedTemporaryFile() as file:
            yield Path(file.name)
