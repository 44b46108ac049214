"""One launch of an elementwise op for many tensors on a GPU: its kernel, and when it is safe."""

import functools
from collections.abc import Sequence

import numpy as np

from te_ops import _libraries
from te_ops._jit import disk_cache
from te_ops._jit.op import Op
from te_ops._runtime import cache
from te_ops._runtime.cuda import driver
from te_ops._runtime.cuda.foreach import ForeachLauncher
from te_ops._runtime.lock import LOCK
from te_ops._spec import Specs


def are_disjoint(addresses: np.ndarray, extents: np.ndarray, scalars: Sequence[int]) -> bool:
    """Whether no two tensors overlap. Those that do must be updated one after the other."""
    others = np.array([address for address in set(scalars) if address], np.int64)
    starts = np.concatenate([addresses, others])
    ends = np.concatenate([addresses + extents, others + 1])
    return bool((np.sort(ends)[:-1] <= np.sort(starts)[1:]).all())


@functools.lru_cache(maxsize=64)
def launcher_for(
    op: Op, specs: Specs, device: driver.Device, *, by_row: bool = False
) -> ForeachLauncher:
    """With `by_row`, each row has its own 0-d inputs, in the table's last columns."""
    definition, attributes = op._definition, op._definition.complete_attributes(op._attributes)
    maths = repr(("foreach", definition.identity, definition.name, specs, attributes, by_row))
    name = cache.entry_name(cache.SOURCE, maths, disk_cache.source_digest())
    with LOCK:
        if not (source := cache.read(name)):
            _libraries.import_compiler()
            from te_ops._codegen.cuda.foreach import compile_foreach
            from te_ops._pipeline.trace import trace

            source = compile_foreach(trace(definition, specs, attributes).graph, by_row).encode()
            cache.write(name, source)
        return ForeachLauncher(device, source.decode())
