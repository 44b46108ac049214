"""A graph's symbolic sizes: computed from its inputs, and as the run-time extents of a region."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from te_ops._symbolic.size import symbol
from te_ops._torch_internals import hint_of
from te_ops._torch_internals.backend import formula_of, value_of_formula
from te_ops.torch._backend.graphs.nodes import value_of

aten = torch.ops.aten

#: SymPy's and PyTorch's functions of integers, by name.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


class Sizes:
    """Computes sizes from the graph's inputs, so that no tensor is stored only to be measured."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        inputs = graph.find_nodes(op="placeholder")
        self._latest = inputs[-1] if inputs else None
        self._nodes: dict[Any, fx.Node] = {}
        self._measures: dict[Any, tuple[Any, fx.Node, int]] = {}
        tensors: dict[fx.Node, Tensor] = {}
        for node in inputs:
            if isinstance(value := value_of(node), torch.SymInt):
                self._nodes[formula_of(value)] = node
            elif isinstance(value, Tensor) and value.layout is torch.strided:
                tensors[node] = value
        for node, x in tensors.items():
            for axis, size in enumerate(x.shape):
                if isinstance(size, torch.SymInt):
                    self._measures.setdefault(formula_of(size), (aten.sym_size.int, node, axis))
        # A stride is the last resort: a saved tensor may come back from a hook in another layout.
        for node, x in tensors.items():
            for axis, step in enumerate(x.stride()):
                if isinstance(step, torch.SymInt) and not self._is_known(formula_of(step)):
                    self._measures[formula_of(step)] = aten.sym_stride.int, node, axis

    def can_compute(self, size: Any) -> bool:
        if not isinstance(size, torch.SymInt):
            return True
        return hint_of(size) is not None and self._is_known(formula_of(size))

    def node_for(self, size: Any) -> fx.Node | int:
        """`size` is an int, a SymInt or its formula."""
        formula = formula_of(size) if isinstance(size, torch.SymInt) else size
        if isinstance(formula, int) or formula.is_Integer:
            return int(formula)
        if formula not in self._nodes:
            if formula in self._measures:
                self._nodes[formula] = self._call(*self._measures[formula])
            else:
                call = functools.partial(self._call, _FUNCTIONS[type(formula).__name__])
                operands: list[Any] = [*map(self.node_for, formula.args)]
                self._nodes[formula] = functools.reduce(call, operands)
        return self._nodes[formula]

    def stop_measuring_results(self) -> None:
        for op in (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default):
            for node in self._graph.find_nodes(op="call_function", target=op):
                if node.args[0].op != "placeholder" and self.can_compute(size := value_of(node)):
                    if isinstance(known := self.node_for(size), fx.Node):
                        known.meta.setdefault("val", size)
                    for user in list(node.users):
                        user.replace_input_with(node, known)

    def _is_known(self, formula: Any) -> bool:
        if formula.is_Integer or formula in self._nodes or formula in self._measures:
            return True
        return type(formula).__name__ in _FUNCTIONS and all(map(self._is_known, formula.args))

    def _call(self, function: Any, *args: Any) -> fx.Node:
        with self._graph.inserting_after(self._latest):
            self._latest = self._graph.call_function(function, args)
        return self._latest


class Extents:
    """Names one region's run-time extents in the order of their use, so that layers look alike.

    A sum or a product is kept as one. Any other formula is an extent of its own.
    """

    def __init__(self) -> None:
        self._symbols: dict[Any, int] = {}
        #: The formula of each extent, and its value in the call that is being traced.
        self.formulas: dict[str, Any] = {}
        self.values: dict[str, int] = {}

    def __call__(self, size: Any) -> int:
        return self._convert(formula_of(size), size) if isinstance(size, torch.SymInt) else size

    def _convert(self, formula: Any, whole: torch.SymInt) -> int:
        if formula.is_Integer:
            return int(formula)
        if formula not in self._symbols:
            if formula.is_Add or formula.is_Mul:
                parts = [self._convert(part, whole) for part in formula.args]
                return sum(parts) if formula.is_Add else math.prod(parts)
            if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
                return math.prod([self._convert(formula.base, whole)] * int(formula.exp))
            name = f"n{len(self._symbols)}"
            self._symbols[formula], self.formulas[name] = symbol(name), formula
            self.values[name] = value_of_formula(formula, whole)
        return self._symbols[formula]
