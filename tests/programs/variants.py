"""Compiles a program with run-time extents, as a direct call would, and runs it at each size."""

import contextlib
import re
from collections import Counter
from unittest import mock

from hypothesis import reject
from hypothesis.errors import UnsatisfiedAssumption

import te_ops
from te_ops._jit import hints
from te_ops._jit.specialisation import specialise
from te_ops._pipeline.trace import trace
from te_ops._runtime.arguments import read
from te_ops._spec import symbols_of
from tests.programs.resizing import resized

_MOST_SIZES = 5
_MOST_ELEMENTS = 500_000


def check_sizes(resizable, device, case_of):
    """`case_of(program)` gives its op, arrays and ranges.

    Returns the kernel's explanation, the ranges that it was held to, and a tally.
    """
    cases = _cases(resizable, case_of)
    op, calls = cases[0].op, [_specs(case.arrays) for case in cases]
    specs, extents = _pattern(calls, resizable.apart)
    try:
        with _hints(resizable.exact_hints):
            built, traced = _compile(op, specs, extents, device)
    except te_ops.Error as error:
        device.check(*cases[0])
        return "", cases[0].expected, Counter(["fell back to fixed kernels", _gist(error)])
    assert "fallback" not in built.explanation

    expected, tally = [], Counter(f"fixed, as {why}" for why in {*traced.assumed.reasons.values()})
    assert traced.domain.extents(calls[0]) is not None, f"{traced.domain} lacks its own call"
    for case, call in zip(cases, calls, strict=True):
        if (values := traced.domain.extents(call)) is None:
            tally["sizes that need another variant"] += 1
            continue
        try:
            device.hold(built, case.arrays, case.expected, values)
        except AssertionError as error:
            raise AssertionError(f"{traced.specs} at {values}: {error}") from error
        expected += case.expected
        tally["other sizes run"] += call is not calls[0]
    tally["kernels with a run-time extent"] = int(bool(symbols_of(traced.specs)))
    tally["kernels run at other sizes"] = int(tally["other sizes run"] > 0)
    tally["kernels with conditions"] = int(bool(traced.domain.conditions))
    return built.explanation, expected, tally


def _cases(resizable, case_of):
    cases = []
    for shape in resizable.shapes:
        try:
            program = resized(resizable.program, shape, _MOST_ELEMENTS)
        except (ValueError, IndexError, ZeroDivisionError):
            continue
        if program and len(cases) < _MOST_SIZES:
            with contextlib.suppress(UnsatisfiedAssumption):
                cases.append(case_of(program))
    return cases or reject()


def _specs(arrays):
    return tuple(read("input", array).spec for array in arrays)


def _pattern(calls, apart):
    """Specs with a name for each axis whose length varies, and their values in the first call."""
    specs, names, extents = [], {}, {}
    for alike in zip(*calls, strict=True):
        shape = []
        for lengths in zip(*(spec.shape for spec in alike), strict=True):
            if len({*lengths}) == 1 or not lengths[0]:
                shape.append(lengths[0])
                continue
            shape.append(names.setdefault(len(names) if apart else lengths, f"n{len(names):02}"))
            extents[shape[-1]] = lengths[0]
        specs.append(te_ops.Spec(shape, alike[0].dtype, order=_order(alike)))
    return tuple(specs), extents


def _order(specs):
    """One that suits the first and most others. An axis of length 1 does not show its place."""

    def merit(order):
        suits = [te_ops.Spec(spec.shape, spec.dtype, order=order) == spec for spec in specs]
        return suits[0], sum(suits)

    return max((spec.order for spec in specs), key=merit)


def _hints(are_exact):
    def exact(specs, extents):
        return {s.name: max(2, extents[s.name]) for s in symbols_of(specs)}

    return mock.patch.object(hints, "typical", exact if are_exact else hints.typical)


def _compile(op, specs, extents, device):
    def tracer(specs):
        return trace(op._definition, specs, {})

    traced = specialise(tracer, specs, extents)
    while True:
        with traced.resumed():
            built = device.build(op, traced.specs)
        if not traced.has_lost_an_extent:
            return built, traced
        traced = traced.refined(tracer)


def _gist(error):
    return "raised: " + re.sub(r"\d+", "N", str(error).partition(" (inputs")[0])[:150]
