"""On a GPU, runs elementwise regions that differ only in their shapes in a few launches.

An optimiser's step has such a region for each parameter.
"""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from te_ops._errors import Error, OutOfMemory, naming
from te_ops._jit.memory_cache import newest_first
from te_ops._runtime.arguments import read
from te_ops._runtime.cuda import driver
from te_ops._runtime.cuda.foreach import CHUNK
from te_ops._runtime.cuda.frameworks import Guard, Torch
from te_ops._spec import Spec, byte_size, is_fixed
from te_ops._torch_internals.backend import multiply_add
from te_ops.torch._backend.graphs import nodes
from te_ops.torch._backend.graphs.nodes import value_of
from te_ops.torch._backend.lowerings import Kind
from te_ops.torch._backend.lowerings.copies import copy_strided
from te_ops.torch._backend.lowerings.creation import full_strided
from te_ops.torch._backend.regions.outline import Outlined
from te_ops.torch._backend.regions.program import Input, Program
from te_ops.torch._backend.regions.region import Region, op_for
from te_ops.torch._core.shared_launch import are_disjoint, launcher_for

aten = torch.ops.aten

#: Fewer regions cost the host less one by one.
_FEWEST = 8
#: Elementwise, though PyTorch does not tag them so.
_UNTAGGED = (
    *(aten.copy_.default, aten._to_copy.default, aten.scalar_tensor.default, multiply_add),
    torch.ops.prims.convert_element_type.default,
)
#: Likewise. Their lists repeat the result's shape and strides, and their lowerings ignore them.
_SIZED = (aten.full.default, full_strided, copy_strided)


def batches(run: Sequence[Outlined]) -> list[list[Outlined]]:
    """Consecutive regions, in an order that they may run in. Those in one list run together."""
    if len(run) < _FEWEST or value_of(run[0].outputs[0]).device.type != "cuda":
        return [[one] for one in run]
    alike: dict[tuple[Any, ...], list[Outlined]] = defaultdict(list)
    for depth, one in zip(_depths(run), run, strict=True):
        device = value_of(one.outputs[0]).device
        flat = device.type == "cuda" and not one.rulers and _flattened(one.program)
        alike[depth, device, flat.digest if flat else id(one)].append(one)
    if max(map(len, alike.values())) < _FEWEST:
        return [[one] for one in run]
    found = []
    for _, some in sorted(alike.items(), key=lambda item: item[0][0]):
        found += [some] if len(some) >= _FEWEST else [[one] for one in some]
    return found


def _depths(run: Sequence[Outlined]) -> list[int]:
    """Of two regions at one depth, neither writes what the other reads or writes."""
    written: dict[int, int] = defaultdict(int)
    used: dict[int, int] = defaultdict(int)
    depths = []
    for one in run:
        reads, writes = (set().union(*map(nodes.storages, x)) for x in (one.inputs, one.outputs))
        depths.append(1 + max([*(written[s] for s in reads), *(used[s] for s in writes)]))
        written |= dict.fromkeys(writes, depths[-1])
        used |= {storage: max(used[storage], depths[-1]) for storage in reads | writes}
    return depths


def _flattened(program: Program) -> Program | None:
    """The program for one chunk, if its tensors all lie alike, but for 0-d inputs and constants."""
    model = program.outputs[0].spec

    def is_alike(spec: Spec) -> bool:
        return (spec.shape, spec.order) == (model.shape, model.order)

    def flat(spec: Spec) -> Spec:
        return Spec([CHUNK], spec.dtype) if is_alike(spec) else spec

    if not (is_fixed(model) and all(is_alike(y.spec) for y in program.outputs)):
        return None
    if any(x.strides or (x.spec.shape and not is_alike(x.spec)) for x in program.inputs):
        return None
    steps = []
    for step in program.instructions:
        if step.op in _SIZED:
            step = step._replace(args=tuple([] if isinstance(x, list) else x for x in step.args))
        elif not (torch.Tag.pointwise in step.op.tags or step.op in _UNTAGGED):
            return None
        if (shape := getattr(step.results, "shape", None)) == model.shape:
            step = step._replace(results=step.results._replace(shape=(CHUNK,)))
        elif shape != () or step.kind is not Kind.CONSTANT:
            return None
        steps.append(step)
    inputs = tuple(Input(flat(x.spec)) for x in program.inputs)
    outputs = tuple(y._replace(spec=flat(y.spec)) for y in program.outputs)
    return Program(inputs, tuple(steps), outputs)


class Foreach:
    """A node of the fused graph. It returns each region's results in turn.

    A row has the positions, among the node's arguments, of one region's inputs.
    """

    def __init__(self, regions: Sequence[Region], rows: Sequence[Sequence[int]]) -> None:
        self.regions, self._rows, self._gpu = regions, rows, regions[0].device.index
        flat: Any = _flattened(regions[0].program)
        self._flat, self.__name__ = flat, f"foreach_{flat.name}"
        self._specs = {
            position: x.spec
            for region, row in zip(regions, rows, strict=True)
            for position, x in zip(row, region.program.inputs, strict=True)
        }
        self._bytes = np.array([byte_size(self._specs[i]) for i in range(len(self._specs))])
        self._sizes = np.array([np.prod(r.program.outputs[0].spec.shape) for r in regions], int)
        #: The outputs that need memory. They are numbered after the arguments.
        self._fresh: list[Spec] = []
        places = [
            [self._place(output, row) for output in region.program.outputs]
            for region, row in zip(regions, rows, strict=True)
        ]
        self._results = [place for row in places for place in row]
        self._written = [place for place in self._results if place < len(self._specs)]
        # The kernel takes the arrays first, and then the 0-d inputs.
        specs = [x.spec for x in (*flat.inputs, *flat.outputs)]
        columns = sorted(range(len(specs)), key=lambda column: not specs[column].shape)
        self._table = np.hstack([rows, places])[:, columns]
        self._guards: tuple[Guard, ...] = ()
        self._launch: Any = None
        self._has_failed = False

    def _place(self, output: Any, row: Sequence[int]) -> int:
        if output.target is not None:
            return row[output.target]
        self._fresh.append(output.spec)
        return len(self._specs) + len(self._fresh) - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Foreach, (self.regions, self._rows)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        if any(guard(*tensors) for guard in self._guards) or self._accept(tensors):
            framework = self._framework
            addresses = np.fromiter(map(framework.address, tensors), np.int64, len(tensors))
            if addresses.all() and (not self._written or are_disjoint(addresses, self._bytes, ())):
                with framework.on_device(self._gpu):
                    fresh = [allocate() for allocate in self._allocators]
                more = np.fromiter(map(framework.address, fresh), np.int64, len(fresh))
                table = np.concatenate([addresses, more])[self._table]
                framework.mark_modified([tensors[i] for i in self._written])
                self._launch(framework.stream(self._gpu), table, self._sizes, ())
                values = (*tensors, *fresh)
                return [values[place] for place in self._results]
        calls = zip(self.regions, self._rows, strict=True)
        return [y for region, row in calls for y in region(*(tensors[i] for i in row))]

    def _accept(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the kernel can take tensors like these. If not, each region sees to its own."""
        if self._has_failed or any(tensors[i].is_inference() for i in self._written):
            return False
        try:
            if not all(read("input", x).lies_as(self._specs[i]) for i, x in enumerate(tensors)):
                return False
        except Error:
            return False
        try:
            self._launch = self._launch or self._build()
        except OutOfMemory:
            raise
        except Error as error:
            self._has_failed = True
            message = f"{len(self.regions)} like regions take a launch each: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return False
        self._framework = Torch()
        self._allocators = [*map(self._framework.allocator, self._fresh)]
        self._guards = newest_first(self._framework.guard(tensors), self._guards)
        return True

    def _build(self) -> Any:
        specs = tuple(x.spec for x in self._flat.inputs)
        with naming(self.__name__):
            return launcher_for(op_for(self._flat), specs, driver.device(self._gpu), by_row=True)
