"""The interface between the pipeline and a device's schedule rules and code generator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from te_ops._ir.graph import Graph
from te_ops._ir.nest import Stage
from te_ops._runtime.artifact import Requirements, Signature
from te_ops._runtime.target import Target
from te_ops.schedules.groups import Options, Tuned
from te_ops.schedules.step import Schedule, Step


@dataclass(frozen=True)
class Code:
    """A kernel's generated code."""

    #: LLVM IR, or one file of CUDA C++.
    source: str
    #: The IRModule that TVM's code generator was given.
    tir: Any
    #: What the device's runtime loads.
    objects: tuple[bytes, ...]
    requirements: Requirements
    #: The (output, input) pairs that may be the very same memory.
    in_place: frozenset[tuple[int, int]]


@dataclass(frozen=True)
class Emitted:
    """A kernel's TIR, and the slow work that is left to do on it."""

    tir: Any
    #: May run on any thread, beside others. It takes no lock and asks nothing about extents.
    finish: Callable[[], Code]


class Backend(ABC):
    """The compiler passes that depend on the device. `names` are those of the graph's arguments."""

    #: The schedule rules' configuration, and the values that tuning may try for its fields.
    default_config: Any
    options: Options

    def __init__(self, target: Target, config: Any = None) -> None:
        self.target = target
        self.config = config or self.default_config

    @abstractmethod
    def fuse(self, graph: Graph) -> list[Stage]:
        """The fused stages, before hoisting. Tuning records are keyed by these."""

    @abstractmethod
    def schedule(self, graph: Graph, fused: Sequence[Stage], tuned: Tuned | None) -> list[Step]:
        """Hoist, and apply a rule to each stage. `tuned` has each group's changes to `config`."""

    @abstractmethod
    def tunable_fields(self, rule: Schedule) -> Sequence[str]:
        """The fields of the configuration that a rule reads."""

    @abstractmethod
    def explain(self, graph: Graph, steps: Sequence[Step], names: Sequence[str]) -> str:
        """The text of `Kernel.explain`, below the signature."""

    @abstractmethod
    def generate(self, graph: Graph, steps: Sequence[Step], names: Sequence[str]) -> Emitted: ...

    def public_tir(self, code: Code, signature: Signature) -> Any:
        """The module that `Kernel.tir` returns."""
        return code.tir
