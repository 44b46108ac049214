"""The fast path on the CPU: native code checks the arrays against a table, and runs the kernel."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from te_ops import _torch_internals
from te_ops._errors import naming
from te_ops._runtime import arrays
from te_ops._runtime.arrays import Allocator, Arrays, is_frozen
from te_ops._runtime.cpu import allocate, loader
from te_ops._runtime.cpu.call_check import CallCheck, Slot, can_read_ndarrays
from te_ops._runtime.cpu.executable import CpuExecutable, mark_modified
from te_ops._runtime.executable import FastPath
from te_ops._runtime.results import Pack
from te_ops._spec import Spec, numpy_dtype

_call = getattr(operator, "call", lambda function: function())  # in C from Python 3.11


def make_fast_path(
    executable: CpuExecutable, count: int, inputs: Arrays, given: Arrays
) -> FastPath | None:
    on_torch = any(array and arrays.is_torch(array.value) for array in inputs)
    if not _repeatable(executable, inputs, given, on_torch):
        return None
    outputs = _Outputs(executable, inputs, given, on_torch)
    slots = [Slot(array.spec, array.view.dtype, "input") for array in inputs if array]
    gather_inputs, allocators = _input_gatherer(inputs[:count]), outputs.allocators
    if executable.extents:
        slots.append(Slot(Spec([len(executable.extents)], "int64"), np.dtype("int64"), "input"))
        gather_inputs = _with_extents(gather_inputs, executable.extents, on_torch)
    check = CallCheck(slots + outputs.slots, for_numpy=not on_torch)
    run = _torch_runner(executable, check, inputs, outputs) if on_torch else None
    run_ndarrays = executable.entries.run_ndarrays
    only = allocators[0] if len(allocators) == 1 else None  # It saves a tenth of a small call.
    takes_out = any(given)
    pack = outputs.pack if outputs.rearranged else executable.pack

    def fast_path(tensors: Any, out: Any) -> Any:
        if gather_inputs and (tensors := gather_inputs(tensors)) is None:
            return None
        if out is None and not takes_out:
            results = (only(),) if only else tuple(map(_call, allocators))
        elif (results := outputs.gather(out)) is None:
            return None
        every = tensors + results
        try:
            ran = run(every) if run else run_ndarrays(check.address, id(every))
        except (IndexError, MemoryError) as error:
            with naming(executable.signature.op):
                raise loader.failure(error) from error
        except Exception:
            return None  # Such as a tensor that DLPack cannot describe.
        return pack(results) if ran else None

    return fast_path


def _repeatable(executable: CpuExecutable, inputs: Arrays, given: Arrays, on_torch: bool) -> bool:
    """Whether the call copied nothing, and had arrays of one kind that the glue can read."""
    kinds = set()
    specs = executable.signature.inputs + executable.signature.outputs
    for array, spec in zip([*inputs, *given], specs, strict=True):
        if spec and (0 in spec.shape or (array and not array.lies_as(spec))):
            return False
        if array and not arrays.is_scalar(array.value):
            kinds.add(type(array.value))
        elif array and isinstance(array.value, int) and abs(array.value) >= 2**31:
            return False  # It is int64 only while it is large, which the table cannot check.
    if on_torch:
        exports = hasattr(sys.modules["torch"].Tensor, "__dlpack_c_exchange_api__")
        return exports and kinds <= _torch_types()
    return kinds <= {np.ndarray} and can_read_ndarrays()


def _torch_types() -> set[type]:
    torch = sys.modules["torch"]
    return {torch.Tensor, torch.nn.Parameter}


def _input_gatherer(inputs: Arrays) -> Callable[[Any], Any] | None:
    """Makes arrays of the scalars among the tensors and drops the Nones, where there are any."""
    count = len(inputs)
    special = [
        (position, type(array.value), array.view.dtype) if array else (position, type(None), None)
        for position, array in reversed(list(enumerate(inputs)))
        if array is None or arrays.is_scalar(array.value)
    ]

    def gather(tensors: Any) -> Any:
        if len(tensors) != count:
            return None
        gathered = list(tensors)
        for position, kind, dtype in special:
            if type(gathered[position]) is not kind:
                return None
            if dtype is None:
                del gathered[position]
                continue
            try:
                gathered[position] = np.array(gathered[position], dtype)
            except OverflowError:
                return None
        return tuple(gathered)

    return gather if special else None


def _with_extents(
    gather: Callable[[Any], Any] | None, extents: Sequence[int], on_torch: bool
) -> Callable[[Any], Any]:
    """Appends the table of run-time extents, which a kernel takes as its last input."""
    import tvm_ffi

    table = np.array(extents, np.int64)
    last = (tvm_ffi.from_dlpack(table) if on_torch else table,)

    def with_extents(tensors: Any) -> Any:
        if gather and (tensors := gather(tensors)) is None:
            return None
        return tensors + last

    return with_extents


class _Outputs:
    """Where each of a call's outputs comes from and goes to.

    The kernel has a slot for each output that is not disabled. An array in `out=` that is unsafe to
    write in place has a fresh one in its stead, and is itself checked in a further slot.
    """

    def __init__(self, executable: CpuExecutable, inputs: Arrays, given: Arrays, on_torch: bool):
        make_allocator = allocate.torch_allocator if on_torch else allocate.numpy_allocator
        in_place, unsafe = executable.artifact.in_place, executable.unsafe_outputs(inputs, given)
        present = [position for position, array in enumerate(inputs) if array]
        enabled = [(p, spec) for p, spec in enumerate(executable.signature.outputs) if spec]
        self.slots: list[Slot] = []
        self._sources: list[tuple[int, Allocator | None]] = []
        for position, spec in enabled:
            if (array := given[position]) and position not in unsafe:
                may_be = [i for i, source in enumerate(present) if (position, source) in in_place]
                self.slots.append(Slot(spec, array.view.dtype, "given", may_be))
                self._sources.append((position, None))
            else:
                self.slots.append(Slot(spec, numpy_dtype(spec.dtype), "fresh"))
                self._sources.append((position, make_allocator(spec)))
        self._copies = []
        for slot, (position, spec) in enumerate(enabled):
            if (array := given[position]) and position in unsafe:
                self._copies.append((slot, len(self.slots)))
                self.slots.append(Slot(spec, array.view.dtype, "given", range(len(present))))
                self._sources.append((position, None))

        last_slot = {position: slot for slot, (position, _) in enumerate(self._sources)}
        self._returned = [last_slot.get(position) for position in range(len(given))]
        self.versioned = [last_slot[p] for p, a in enumerate(given) if a and a.versioned]
        self._absent = [array is None for array in given]
        self._copy = sys.modules["torch"].Tensor.copy_ if on_torch else np.copyto
        self._pack: Pack = executable.pack
        self.allocators = [allocator for _, allocator in self._sources if allocator]
        self.rearranged = self._returned != list(range(len(self.slots)))

    def gather(self, out: Any) -> Any:
        """An array for each slot, or None if `out` is not of the form that it was."""
        if type(out) is not tuple and not isinstance(out, tuple | list):
            out = (out,)
        if [value is None for value in out] != self._absent:
            return None
        return tuple([fresh() if fresh else out[position] for position, fresh in self._sources])

    def pack(self, results: Sequence[Any]) -> Any:
        for source, target in self._copies:
            self._copy(results[target], results[source])
        return self._pack([None if slot is None else results[slot] for slot in self._returned])


def _torch_runner(
    executable: CpuExecutable, check: CallCheck, inputs: Arrays, outputs: _Outputs
) -> Callable[[tuple[Any, ...]], Any]:
    """Checks what DLPack leaves out of a tensor, and has the glue check the rest."""
    torch, types = sys.modules["torch"], _torch_types()
    run_tensors = executable.entries.run_tensors
    is_scalar = [arrays.is_scalar(array.value) for array in inputs if array]
    first_output = len(is_scalar) + bool(executable.extents)
    count = first_output + len(outputs.slots)
    modified = [i for i, slot in enumerate(outputs.slots, first_output) if slot.role == "given"]
    versioned = [first_output + slot for slot in outputs.versioned]
    callers = [i for i, scalar in enumerate(is_scalar) if not scalar] + modified
    dispatch_modes, is_tracing = (
        _torch_internals.dispatch_mode_count,
        _torch_internals.is_jit_tracing,
    )
    forward_ad_level, is_zero = _torch_internals.forward_ad_level, _torch_internals.is_zero_tensor

    def run(every: tuple[Any, ...]) -> Any:
        if len(every) != count or forward_ad_level() >= 0 or dispatch_modes() or is_tracing():
            return None
        for i in callers:
            tensor = every[i]
            # A slice of a zero tensor has an address, though no memory.
            if type(tensor) not in types or tensor.is_neg() or is_zero(tensor):
                return None
            if tensor.requires_grad and torch.is_grad_enabled():
                return None
        if not modified:
            return run_tensors(check.address, *every)
        for i in modified:
            if is_frozen(every[i]):
                return None
        if not run_tensors(check.address, *every):
            return None
        mark_modified([every[i] for i in versioned])
        return True

    return run
