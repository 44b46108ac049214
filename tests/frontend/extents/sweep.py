"""Compares the TOPI functions that take run-time extents with themselves on fixed ones:

    python -m tests.frontend.extents.sweep

A row of the repairs' tables is traced with a name for every axis, and then run at other extents.
"""

import argparse
import random
import re
import sys
from dataclasses import replace

import numpy as np

import te_ops
from te_ops._frontend.extent_guards.topi_rules import RULES
from te_ops._symbolic.size import symbols
from tests.frontend.extents.support import at, outcome
from tests.frontend.topi_repairs import sweep
from tests.frontend.topi_repairs.cases import Case
from tests.symbolic.kernels import Variant


def _row(name, inputs, *arguments):
    return Case(name, inputs, lambda function, *tensors: function(*tensors, *arguments), None)


_IMAGE, _WINDOW = (2, 3, 7, 8), ((3, 2), (2, 2), (1, 1), (1, 0, 2, 1))
ROWS = [
    *(case for case in sweep.CASES if case.function in RULES and case.reference),
    # The paths that leave extents open, where those rows take one that fixes them.
    _row("nn.pool2d max, rounding down", [_IMAGE], *_WINDOW, "max"),
    _row("nn.pool2d avg, rounding down", [_IMAGE], *_WINDOW, "avg"),
    _row("nn.pool2d avg of the image alone", [_IMAGE], *_WINDOW, "avg", False, "NCHW", False),
    _row("nn.adaptive_pool avg to one", [_IMAGE], (1, 1), "avg"),
    _row("nn.adaptive_pool max to one", [_IMAGE], (1, 1), "max"),
    _row("nn.matmul of batches", [(2, 1, 3, 4), (5, 4, 6)]),
    _row("subtract both ways", [(3, 1, 5), (4, 1)]),
    _row("strided_slice on one axis", [(9, 13)], [-2], [1], [-3], [1]),
]
_EXTENTS = (1, 1, 2, 3, 4, 6, 8, 11, 18)


def fault(case, dtype, runs=2):
    """How the row differs from its fixed kernels, or None."""

    @te_ops.op
    def op(*tensors):
        results = case.apply(*tensors)
        # An extent's dtype reaches the results of `argmax`, and of arithmetic on it.
        return [*results, *(extent for result in results for extent in result.shape)]

    specs, values = [], {}
    for i, (x, given) in enumerate(zip(case.arrays(dtype, "ordinary"), case.inputs, strict=True)):
        names = [f"n{i}_{axis}" for axis in range(x.ndim) if isinstance(given, tuple)]
        specs.append(te_ops.Spec(names or x.shape, x.dtype.name))
        values |= zip(names, x.shape, strict=False)
    try:
        outcome(op, at(specs, values), {})
    except te_ops.Error:
        return None
    found = outcome(op, specs, values)
    signature = found.traced.signature
    draws = _other_extents(found)
    for draw in draws:
        fixed = outcome(op, at(signature.inputs, draw), {}).traced.signature
        if at(signature.outputs, draw) != [*fixed.outputs]:
            return f"at {draw}, the results are {signature.outputs} and not {fixed.outputs}"
    variant = Variant(op, specs, values) if draws[:runs] else None
    for draw in draws[:runs]:
        pairs = zip(at(signature.inputs, draw), case.inputs, strict=True)
        inputs = [spec.shape if isinstance(given, tuple) else given for spec, given in pairs]
        arrays = replace(case, inputs=inputs).arrays(dtype, "ordinary")
        kernels = variant.at(**draw), op.compile(*arrays)
        pairs = zip(*(_run(kernel, arrays) for kernel in kernels), strict=True)
        if not all(np.allclose(a, b, 1e-4, 1e-4, equal_nan=True) for a, b in pairs):
            return f"at {draw}, the values differ"
    return None


def _other_extents(found):
    """Some that the kernel serves, beginning with the least."""
    shapes = (spec.shape for spec in found.traced.signature.inputs)
    free = sorted({symbol for shape in shapes for n in shape for symbol in symbols(n)})
    rng = random.Random(0)
    draws = [{s.name: s.least for s in free}]
    draws += [{s.name: s.least - 1 + rng.choice(_EXTENTS) for s in free} for _ in range(50)]
    return [d for d in draws if d and all(c.holds(d) for c in found.conditions)][:4]


def _run(kernel, arrays):
    """A row's indices may be out of range at these extents. Both kernels must then say so."""
    try:
        return [np.asarray(result, "float64") for result in kernel(*arrays)]
    except te_ops.Error:
        return [np.nan]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for rows")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int32"])
    parser.add_argument("--runs", type=int, default=2, help="0 compares only shapes and dtypes")
    arguments = parser.parse_args()
    rows, faults = [case for case in ROWS if re.search(arguments.pattern, case.name)], 0
    for case in rows:
        for dtype in arguments.dtypes:
            try:
                why = fault(case, dtype, arguments.runs)
            except te_ops.Error as error:
                why = str(error)
            if why:
                faults += 1
                print(f"{case.name} [{dtype}]: {why}", flush=True)
    print(f"{len(rows)} rows, {faults} faults")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
