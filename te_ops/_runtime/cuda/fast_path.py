"""The fast path on a GPU: a function written for calls like one that has passed every check.

A kernel may take only microseconds there, so the function has no loop and looks nothing up.
For `relu(x)` it is, in short:

    (v0,) = tensors
    if not guard(v0) or mode0(): return None
    a0 = address(v0)
    if not a0 or a0 % 16: return None
    v1 = allocate1(); a1 = address(v1)
    launch(stream(0), 0, a0, a1)
    return v1

`v3` and `a3` are the value and the address at position 3 among the inputs and then the outputs.
No text of the user's goes into it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from te_ops._errors import Error
from te_ops._runtime import arrays
from te_ops._runtime.arrays import Arrays
from te_ops._runtime.cuda.executable import CudaExecutable, library_and_gpu
from te_ops._runtime.executable import FastPath
from te_ops._spec import Spec, byte_size

_FROM_THE_FRAMEWORK = ("address", "copy", "current_device", "mark_modified", "on_device", "stream")


def make_fast_path(
    executable: CudaExecutable, count: int, inputs: Arrays, given: Arrays
) -> FastPath | None:
    """A call passes the first `count` inputs. Any other is absent, or one that is never read."""
    for position, array in enumerate([*inputs, *given]):
        if array and arrays.is_scalar(array.value):
            if isinstance(array.value, int) and abs(array.value) >= 2**31:
                return None  # It is int64 only while it is large.
        elif array and not (array.view.size and executable.is_usable(array, position)):
            return None
    return _Writer(executable, count, inputs, given).function()


class _Writer:
    def __init__(self, executable: CudaExecutable, count: int, inputs: Arrays, given: Arrays):
        self._executable, self._count, self._first_output = executable, count, len(inputs)
        self._specs: Sequence[Any] = executable.signature.inputs + executable.signature.outputs
        self._arguments: Sequence[Any] = [*inputs, *given]
        self._framework, self._device = library_and_gpu(self._arguments)
        self._unread = [p for p in range(count, len(inputs)) if inputs[p]]
        self._arguments = [None if p in self._unread else x for p, x in enumerate(self._arguments)]
        self._launcher = executable.launcher(self._device)
        present = [p for p, array in enumerate(self._arguments) if array]
        self._numbers = [p for p in present if arrays.is_scalar(self._arguments[p].value)]
        #: For each of the caller's arrays, the first position at which that very object came.
        self._first: dict[int, int] = {}
        seen: dict[int, int] = {}
        for p in present:
            if p not in self._numbers:
                self._first[p] = seen.setdefault(id(self._arguments[p].value), p)
        self._distinct = list(seen.values())
        self._written = [p for p in self._first if p >= len(inputs)]
        self._unsafe = {len(inputs) + o for o in executable.unsafe_outputs(inputs, given)}
        self._names: dict[str, Any] = {
            **{name: getattr(self._framework, name) for name in _FROM_THE_FRAMEWORK},
            "launch": self._launcher.__call__,
            "array": np.array,
            "Error": Error,
            "op": executable.signature.op,
            "pack": executable.pack,
        }

    def function(self) -> FastPath | None:
        modes = self._framework.modes(self._values(self._distinct), self._values(self._written))
        if any(mode() for mode in modes):
            return None
        parts = self._unpack(), self._guard(modes), self._locate(), self._run()
        body = "".join(f"\n    {line}" for part in parts for line in part)
        text = f"def call(tensors, out=None):{body}"
        exec(compile(text, "<te_ops fast path>", "exec"), self._names)
        return self._names["call"]

    def _unpack(self) -> Iterator[str]:
        outputs = range(self._first_output, len(self._specs))
        yield f"if len(tensors) != {self._count}: return None"
        yield f"({_listed('v', range(self._count))}) = tensors"
        if self._written:
            yield "if not isinstance(out, (tuple, list)): out = (out,)"
            yield f"if len(out) != {len(outputs)}: return None"
            yield f"({_listed('v', outputs)}) = out"
        else:  # `out` may also be a None for each output.
            yield "if out is not None and (not isinstance(out, (tuple, list))"
            yield f"    or len(out) != {len(outputs)} or any(v is not None for v in out)):"
            yield "    return None"

    def _guard(self, modes: Sequence[Any]) -> Iterator[str]:
        passed = [*range(self._count), *range(self._first_output, len(self._specs))]
        passed = passed if self._written else passed[: self._count]
        self._name("guard", self._framework.guard(self._values(self._distinct)))
        differences = [f"not guard({_listed('v', self._distinct)})"]
        differences += [f"v{p} is not None" for p in passed if not self._arguments[p]]
        differences += [f"v{p} is not v{first}" for p, first in self._first.items() if p != first]
        for p in self._numbers:
            kind = self._name(f"type{p}", type(self._arguments[p].value))
            differences.append(f"type(v{p}) is not {kind}")
        differences += [self._name(f"mode{i}", mode) + "()" for i, mode in enumerate(modes)]
        yield f"if {' or '.join(differences)}: return None"
        yield f"if current_device() != {self._device}:"
        yield f"    with on_device({self._device}): return call(tensors, out)"

    def _locate(self) -> Iterator[str]:
        """The addresses of the caller's arrays, and the bytes of its numbers."""
        for p, first in self._first.items():
            yield f"a{p} = address(v{p})" if p == first else f"a{p} = a{first}"
        yield from (f"a{p} = 0" for p in self._unread)
        unfit = [f"not a{p}" for p in self._distinct]
        unfit += [f"a{p} % {self._executable.alignments[p]}" for p in self._first]
        unfit += self._overlaps()
        # A call with arrays apart needs no temporary, and gets a function of its own.
        unfit += [f"a{p} != a{self._at_same_address(p)}" for p in self._unsafe]
        yield f"if {' or '.join(unfit) or False}: return None"
        for p in self._numbers:
            dtype = self._name(f"dtype{p}", self._arguments[p].view.dtype)
            yield f"try: a{p}, bytes{p} = 0, array(v{p}, {dtype}).tobytes()"
            yield "except OverflowError: return None"

    def _at_same_address(self, position: int) -> int:
        found = {p: arrays.address(self._arguments[p].view) for p in self._first}
        return next(p for p, address in found.items() if address == found[position])

    def _overlaps(self) -> Iterator[str]:
        """An array in `out=` is apart from the others, or is an input that it may overwrite."""
        for p in self._written:
            for other in self._distinct:
                if other < p and other != self._first[p]:
                    size, others_size = (byte_size(self._specs[q]) for q in (p, other))
                    meets = f"{-size} < a{p} - a{other} < {others_size}"
                    yield f"{meets} and a{p} != a{other}" if self._may_be(p, other) else meets

    def _may_be(self, output: int, other: int) -> bool:
        """Whether the two may lie in the very same memory."""
        first, second = (self._arguments[p].view for p in (output, other))
        if (first.shape, first.strides) != (second.shape, second.strides):
            return False
        namesakes = [p for p, known in self._first.items() if known == other and p != output]
        pairs = {(output - self._first_output, p) for p in namesakes}
        is_safe = output in self._unsafe or pairs <= self._executable.artifact.in_place
        return is_safe and max(namesakes) < self._first_output and first.itemsize == second.itemsize

    def _run(self) -> Iterator[str]:
        outputs = range(self._first_output, len(self._specs))
        for p in outputs:
            if self._specs[p] and (p in self._unsafe or p not in self._written):
                yield from self._allocate(f"{'fresh' if p in self._unsafe else 'v'}{p}", p)
        workspace = "0"
        if size := self._launcher.workspace_bytes:
            self._name("allocate", self._framework.allocator(Spec((size,), "uint8")))
            yield "workspace = allocate()"
            workspace = "address(workspace)"
        if versioned := [p for p in self._written if self._arguments[p].versioned]:
            yield f"mark_modified(({_listed('v', versioned)}))"
        addresses = _listed("a", [p for p, spec in enumerate(self._specs) if spec])
        numbers = [f"bytes{p}" if p in self._numbers else "b''" for p in self._executable.scalars]
        yield f"try: launch(stream({self._device}), {workspace}, {addresses}{', '.join(numbers)})"
        yield "except Error as error: error.op = op; raise"
        yield from (f"copy(v{p}, fresh{p})" for p in sorted(self._unsafe))
        if self._executable.signature.result == "array":
            yield f"return v{self._first_output}"
        else:
            results = "".join(f"v{p}, " if self._specs[p] else "None, " for p in outputs)
            yield f"return pack(({results}))"

    def _allocate(self, variable: str, position: int) -> Iterator[str]:
        allocator = self._framework.allocator(self._specs[position])
        yield f"{variable} = {self._name(f'allocate{position}', allocator)}()"
        yield f"a{position} = address({variable})"

    def _values(self, positions: Sequence[int]) -> list[Any]:
        return [self._arguments[p].value for p in positions]

    def _name(self, name: str, value: Any) -> str:
        self._names[name] = value
        return name


def _listed(prefix: str, positions: Sequence[int]) -> str:
    return "".join(f"{prefix}{p}, " for p in positions)
