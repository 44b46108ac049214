"""A region's call for tensors like an earlier call's. On the CPU, native code checks and runs."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from te_ops._errors import naming
from te_ops._runtime.arguments import read_out
from te_ops._runtime.arrays import Array, is_frozen, tensor_strides
from te_ops._runtime.cpu import allocate, loader
from te_ops._runtime.cpu.call_check import CallCheck, Slot
from te_ops._runtime.cpu.executable import CpuExecutable
from te_ops._runtime.cuda.executable import CudaExecutable
from te_ops._runtime.cuda.fast_path import make_fast_path
from te_ops._spec import Spec, byte_size, numpy_dtype
from te_ops._torch_internals import increment_version, is_zero_tensor, reinterpret
from te_ops._torch_internals.backend import storage_users

#: From a region's tensors to its results. It returns None, having written nothing, for others.
DirectCall = Callable[[Sequence[Tensor]], Sequence[Tensor] | None]

_is_negated = Tensor.is_neg
_ONE_USER = storage_users(allocate.torch_allocator(Spec([1], "uint8"))())


def direct_call(
    executable: CpuExecutable,
    tensors: Sequence[Tensor],
    targets: Sequence[int | None],
    dying: Collection[int],
) -> DirectCall:
    """The kernel must suit `tensors` as they lie. Its further inputs are rulers.

    `targets` has the input that each output updates, if any. An output may also take the memory of
    one of the inputs `dying`.
    """
    signature, in_place = executable.signature, executable.artifact.in_place
    inputs, outputs = [*filter(None, signature.inputs)], [*filter(None, signature.outputs)]
    slots = [
        _slot(spec, "input", axes=[*zip(x.shape, x.stride(), strict=True)])
        for x, spec in zip(tensors, inputs, strict=False)
    ]
    # No kernel reads a ruler, so the table of extents stands in for those too.
    table = torch.tensor(executable.extents or [0], dtype=torch.int64, device="cpu")
    hidden = (table,) * (len(inputs) - len(tensors) + bool(executable.extents))
    slots += [_slot(Spec(table.shape, "int64"), "input")] * len(hidden)

    spare, makers, copies = list(dying), list[Callable[[Sequence[Tensor]], Tensor]](), []
    for output, (spec, target) in enumerate(zip(outputs, targets, strict=True)):
        may_be = [i for i in range(len(tensors)) if (output, i) in in_place]
        if target in may_be:
            slots.append(_slot(spec, "given", may_be=may_be))
            makers.append(functools.partial(_input, target))
            continue
        slots.append(_slot(spec, "fresh"))
        if (donor := next((i for i in may_be if i in spare), None)) is not None:
            spare.remove(donor)
        makers.append(_allocator(spec, donor))
        if target is not None:
            copies.append((output, target))

    check, run = CallCheck(slots, for_numpy=False), executable.entries.run_tensors

    def call(tensors: Sequence[Tensor]) -> list[Tensor] | None:
        for x in tensors:
            if _is_negated(x) or is_zero_tensor(x):  # DLPack does not say so.
                return None
        results = [make(tensors) for make in makers]
        try:
            return results if run(check.address, *tensors, *hidden, *results) else None
        except (IndexError, MemoryError) as error:
            with naming(executable.signature.op):
                raise loader.failure(error) from error
        except Exception:
            return None  # Such as a tensor that DLPack cannot describe.

    updated = [target for target in targets if target is not None]

    def call_and_update(tensors: Sequence[Tensor]) -> list[Tensor] | None:
        written = [tensors[target] for target in updated]
        if any(map(is_frozen, written)) or (results := call(tensors)) is None:
            return None
        increment_version(written)
        for output, target in copies:  # The kernel may read these after it has written them.
            results[output] = tensors[target].copy_(results[output])
        return results

    return call_and_update if updated else call


def direct_launch(
    executable: CudaExecutable,
    tensors: Sequence[Tensor],
    inputs: Sequence[Array],
    targets: Sequence[int | None],
) -> DirectCall | None:
    """The same on a GPU, unless a tensor is misaligned. `inputs` are the kernel's arguments.

    A tensor with gaps starts where its span does, so it is guarded and passed as it is.
    """

    def out(tensors: Sequence[Tensor]) -> list[Tensor | None]:
        return [None if target is None else tensors[target] for target in targets]

    passed = [
        dataclasses.replace(array, value=x) for array, x in zip(inputs, tensors, strict=False)
    ]
    given = read_out(executable.signature, out(tensors))
    launch: Any = make_fast_path(executable, len(tensors), [*passed, *inputs[len(passed) :]], given)
    return (lambda tensors: launch(tensors, out(tensors))) if launch and any(given) else launch


def _slot(spec: Spec, role: Any, **details: Any) -> Slot:
    return Slot(spec, numpy_dtype(spec.dtype), role, **details)


def _input(position: int, tensors: Sequence[Tensor]) -> Tensor:
    return tensors[position]


def _allocator(spec: Spec, donor: int | None) -> Callable[[Sequence[Tensor]], Tensor]:
    fresh = allocate.torch_allocator(spec)
    if donor is None:
        return lambda tensors: fresh()
    size, shape, strides = byte_size(spec), spec.shape, tensor_strides(spec)

    def over_the_donor(tensors: Sequence[Tensor]) -> Tensor:
        x = tensors[donor]
        return reinterpret(x, shape, strides, 0) if _is_only_user(x, size) else fresh()

    return over_the_donor


def _is_only_user(x: Tensor, size: int) -> bool:
    """Whether nothing else can reach x's memory, given that nothing else holds x itself.

    A retained graph, a hook or a view would hold the storage. Memory that is NumPy's, a file's or
    another process's cannot be resized. A GPU may still be copying from pinned memory.
    """
    try:
        if type(x) is not Tensor or storage_users(x) != _ONE_USER:
            return False
    except RuntimeError:  # vmap's tensors have no storage.
        return False
    storage = x.untyped_storage()
    return storage.resizable() and storage.nbytes() == size and not x.is_pinned()
