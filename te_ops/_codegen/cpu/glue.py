"""Assembles the hand-written LLVM IR that every CPU kernel is linked with."""

import functools
from importlib import resources

from te_ops import _libraries
from te_ops._codegen.cpu import llvm_target
from te_ops._codegen.cpu.objects import assemble
from te_ops._runtime import cache


@functools.cache
def glue(triple: str) -> bytes:
    """The entry points and the launcher as an object file, for the triple's baseline CPU."""
    mode = f"mode_{llvm_target.architecture(triple)}.ll"
    files = "entry.ll", "launch.ll", "homes.ll", "mode.ll", mode
    texts = (resources.files("te_ops._codegen.cpu").joinpath(file).read_text() for file in files)
    text = "\n".join((f'target triple = "{triple}"', *texts))
    name = cache.entry_name(cache.GLUE, text, _libraries.version("apache-tvm"))
    if cached := cache.read(name):
        return cached
    object_code = assemble(text)
    cache.write(name, object_code)
    return object_code
