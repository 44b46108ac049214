"""The op registry. A record enrols its op in the tests, the CLI, the benchmark and the manual."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from te_ops._frontend.results import flatten
from te_ops._jit.op import Op
from te_ops.ops._core.samples import Case, Draw, Workload, workloads

#: Every op of the catalogue by name, once `te_ops.ops` is imported.
RECORDS: dict[str, Record] = {}


@dataclass(frozen=True)
class Invalid:
    """A call that must fail with an error that names `argument`.

    It is the usual call with that argument replaced by `value`, or by `value(usual value)`.
    """

    argument: str
    value: Any


@dataclass(frozen=True)
class Record:
    op: Op
    #: The formula in NumPy. It gets the op's inputs and every attribute, and returns what the op
    #: returns, dtypes included.
    reference: Callable[..., Any]
    #: Realistic arguments. `layout` and the workload's own attributes are added to them.
    make: Callable[[Draw], Case]
    #: More valid calls for the tests: other attributes, ranks and dtypes.
    samples: Callable[[Draw], Iterable[Case]] = lambda draw: ()
    invalid: Sequence[Invalid] = ()
    workloads: Sequence[Workload] = workloads()
    #: The fewest passes over memory that the maths needs, for the arguments of `make`.
    #: It assumes that nothing stays in the cache from one pass to the next.
    passes: int = 1
    #: The inputs that those passes read again, named once for each further read.
    rereads: Sequence[str] = ()
    #: Whether the op reads only as many bytes as it writes.
    gathers: bool = False
    #: Whether time should follow bytes. If not, the benchmark compares with peers only.
    bandwidth_bound: bool = True
    reduces: bool = False
    #: The outputs, by position, that equal the reference to the bit; True for all.
    exact: bool | Sequence[int] = False
    #: Whether the op rounds terms to 16 bits and then adds them. A term near a tie may round either
    #: way, so where two large terms cancel, a right result can be off by a unit of a large one.
    rounds_terms: bool = False
    #: Whether an empty input is an error, as it is for a mean or a maximum.
    refuses_empty: bool = False
    #: Whether NaN and infinity in the full-size inputs are inside the op's contract.
    nonfinite: bool = True

    @property
    def name(self) -> str:
        return self.op._definition.name

    @property
    def bprop(self) -> Callable[..., Any] | None:
        return self.op._definition.rule

    @property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.op._definition.function)

    @property
    def input_names(self) -> list[str]:
        parameters = self.signature.parameters.values()
        return [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]

    @property
    def defaults(self) -> Mapping[str, Any]:
        keywords = (p for p in self.signature.parameters.values() if p.kind is p.KEYWORD_ONLY)
        return {p.name: p.default for p in keywords if p.default is not p.empty}

    def case(self, workload: Workload, *, seed: int = 0, blank: bool = False) -> Case:
        """The arguments for a workload. `blank` ones are good for their shapes and dtypes only."""
        case = self.make(Draw(workload, seed=seed, blank=blank))
        layout = {"layout": workload.layout} if "layout" in self.defaults else {}
        return Case(*case.inputs, **{**layout, **case.attributes, **workload.attributes})

    def expected(self, case: Case) -> tuple[np.ndarray | None, ...]:
        """The reference's outputs, as a tuple even if there is one."""
        with np.errstate(all="ignore"):
            outputs = self.reference(*case.inputs, **{**self.defaults, **case.attributes})
        return as_arrays(outputs)

    def fewest_bytes(self, case: Case, outputs: Any) -> tuple[int, int]:
        """The least memory traffic that the op needs, in bytes, whatever the compiler does."""
        sizes = dict(zip(self.input_names, map(_nbytes, as_arrays(case.inputs)), strict=False))
        read = sum(sizes.values()) + sum(sizes[name] for name in self.rereads)
        written = sum(map(_nbytes, as_arrays(outputs)))
        return written if self.gathers else read, written

    def mismatch(self, outputs: Any, expected: Any, *, exact: bool = True) -> str | None:
        """How the outputs differ from the expected ones, or None if they agree.

        `exact=False` allows the usual tolerance even where the op is exact to the bit.
        """
        from te_ops.testing import assert_close

        outputs, expected = as_arrays(outputs), as_arrays(expected)
        if len(outputs) != len(expected):
            return f"{len(outputs)} outputs, expected {len(expected)}"
        for position, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
            if output is not None and wanted is not None and output.dtype != wanted.dtype:
                return f"output {position} is {output.dtype}, expected {wanted.dtype}"
            bitwise = self.exact if isinstance(self.exact, bool) else position in self.exact
            try:
                assert_close(output, wanted, exact=exact and bitwise, scale=self._scale(wanted))
            except AssertionError as error:
                return f"output {position}: {str(error).removeprefix('output 0: ')}"
        return None

    def _scale(self, expected: np.ndarray | None) -> float | None:
        """The magnitude of the terms behind an output, which scales a comparison's tolerance."""
        if expected is None or not self.rounds_terms or expected.itemsize != 2:
            return None
        return float(np.abs(expected).max(where=np.isfinite(expected), initial=0))


def record(op: Op, make: Callable[[Draw], Case], **fields: Any) -> Callable[[Any], Any]:
    """Register an op with the decorated function as its reference."""

    def register(reference: Callable[..., Any]) -> Callable[..., Any]:
        made = Record(op, reference, make, **fields)
        RECORDS[made.name] = made
        return reference

    return register


def as_arrays(values: Any) -> tuple[np.ndarray | None, ...]:
    """An op's inputs or outputs as a tuple of NumPy arrays and Nones."""
    return tuple(None if value is None else np.asarray(value) for value in flatten(values))


def _nbytes(array: np.ndarray | None) -> int:
    return 0 if array is None else array.nbytes
