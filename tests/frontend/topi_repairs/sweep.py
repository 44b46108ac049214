"""Runs the tables. As a command it runs all of them, and prints faults and a tally:

    python -m tests.frontend.topi_repairs.sweep

A trial is one row in one dtype, on each kind of values, or the row's gradient in float64.
"""

import argparse
import re
import sys
from collections import Counter
from itertools import islice

import numpy as np
import torch
from tvm import te, tirx

import te_ops
from te_ops._pipeline.trace import trace
from te_ops._spec import is_float
from tests.frontend.topi_repairs import table_arrays, table_images, table_layers, table_math  # noqa: F401
from tests.frontend.topi_repairs.cases import ALL, CASES, flat, mismatch

GRADIENT = "gradient"
_ROWS_IN_A_KERNEL = 10


def trials():
    """A row whose inputs are all fixed has only one."""
    found = [(case, GRADIENT) for case in CASES if case.gradient]
    for dtype in ALL:
        typed = [c for c in CASES if any(isinstance(spec, tuple) for spec in c.inputs)]
        found += [(case, dtype) for case in (CASES if dtype == "float32" else typed)]
    return found


def run(chosen):
    """Yields each trial with its verdict, which is "right", "refused" or "wrong", and why."""
    ready = []
    for case, dtype in chosen:
        verdict = _gradient(case) if dtype == GRADIENT else _trace(case, dtype)
        if verdict:
            yield case, dtype, *verdict
        else:
            ready.append((case, dtype))
    for start in range(0, len(ready), _ROWS_IN_A_KERNEL):
        yield from _together(ready[start : start + _ROWS_IN_A_KERNEL])


def _refusal(case, dtype, error):
    is_named = case.function.rpartition(".")[2].removesuffix("_without_weight_transform") in str(
        error
    )
    return "refused" if is_named and dtype not in case.takes else "wrong", str(error)


def _trace(case, dtype):
    """A verdict, if there is one without compiling."""
    specs = [te_ops.Spec(x.shape, x.dtype.name) for x in case.arrays(dtype, "ordinary")]
    try:
        outputs = trace(_op([case])._definition, specs, {}).signature.outputs
    except te_ops.Error as error:
        return _refusal(case, dtype, error)
    if case.reference is None:
        return "wrong", "it is not refused"
    if case.function == "nn.batch_to_space_nd":  # TVM's own ends the process.
        return None
    placeholders = [
        te.placeholder([tirx.IntImm("int64", n) for n in s.shape], s.dtype) for s in specs
    ]
    try:
        stock = [str(result.dtype) for result in case.apply(*placeholders)]
    except Exception:
        return None
    if stock != [spec.dtype for spec in outputs] and not (case.widens and not is_float(dtype)):
        return "wrong", f"TOPI's dtypes are {stock}, not those of {outputs}"
    return None


def _op(cases):
    def rows(*tensors):
        given = iter(tensors)
        return [y for case in cases for y in case.apply(*islice(given, len(case.inputs)))]

    return te_ops.op(rows)


def _together(batch):
    op, faults = _op([case for case, _ in batch]), {}
    try:
        for turn in range(max(len(case.values) for case, _ in batch)):
            kinds = [case.values[turn % len(case.values)] for case, _ in batch]
            arrays = [c.arrays(dtype, kind) for (c, dtype), kind in zip(batch, kinds, strict=True)]
            results = iter(op(*(x for row in arrays for x in row)))
            for i, ((case, _), row) in enumerate(zip(batch, arrays, strict=True)):
                for expected in case.expected(row):
                    if fault := mismatch(np.asarray(next(results)), expected, case.error):
                        faults.setdefault(i, f"on {kinds[i]} values, {fault}")
    except te_ops.Error as error:
        if len(batch) == 1:
            yield *batch[0], *_refusal(*batch[0], error)
        else:
            for trial in batch:
                yield from _together([trial])
        return
    for i, trial in enumerate(batch):
        yield *trial, "wrong" if i in faults else "right", faults.get(i, "")


def _gradient(case):
    arrays = case.arrays("float64", "ordinary")
    leaves = [
        torch.tensor(x, requires_grad=isinstance(spec, tuple))
        for x, spec in zip(arrays, case.inputs, strict=True)
    ]
    result = flat(case.reference(*leaves))[0]
    seed = np.random.default_rng(0).normal(size=result.shape)
    result.backward(torch.tensor(seed))
    try:
        gradients = flat(te_ops.vjp(te_ops.op(lambda *xs: case.apply(*xs)[0]))(*arrays, seed))
    except te_ops.Error as error:
        return "wrong", str(error)
    floats = [leaf for leaf in leaves if leaf.is_floating_point()]
    for leaf, gradient in zip(floats, gradients, strict=True):
        if leaf.requires_grad and (fault := mismatch(gradient, leaf.grad.numpy(), "largest")):
            return "wrong", fault
    return "right", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for rows")
    parser.add_argument("--dtypes", nargs="+", default=[*ALL, GRADIENT])
    arguments = parser.parse_args()
    chosen = [
        (case, dtype)
        for case, dtype in trials()
        if dtype in arguments.dtypes and re.search(arguments.pattern, case.name)
    ]
    tally = Counter()
    for case, dtype, verdict, why in run(chosen):
        tally[verdict] += 1
        if verdict == "wrong":
            print(f"{case.name} [{dtype}]: {why}", flush=True)
    functions, rows = {case.function for case, _ in chosen}, {case.name for case, _ in chosen}
    print(f"{len(functions)} functions, {len(rows)} rows, {len(chosen)} trials: {dict(tally)}")
    sys.exit(bool(tally["wrong"]))


if __name__ == "__main__":
    main()
