"""Sizes and domains as C expressions, in the functions of formulas.c.in."""

import functools
from collections.abc import Iterator, Mapping

from te_ops._runtime.domain import Domain
from te_ops._spec import Specs
from te_ops._symbolic.calls import as_calls

_RELATIONS = {">=": "{} >= 0", "==": "{} == 0", "!=": "nonzero({})"}


def expression(size: int, names: Mapping[str, str]) -> str:
    """`names` has the C variable for each extent."""
    return str(as_calls(size, names, "{}({}, {})".format))


def product(*factors: str) -> str:
    return functools.reduce("multiply({}, {})".format, factors)


def admits(domain: Domain, inputs: Specs, names: Mapping[str, str]) -> str:
    """Whether the call that `inputs` describes lies in the domain. An overflow makes it false."""

    def tests() -> Iterator[str]:
        for size, relation in domain.all_conditions():
            yield _RELATIONS[relation].format(expression(size, names))
        for ours, given in zip(domain.inputs, inputs, strict=True):
            for axis in zip(ours.shape, given.shape, strict=True) if ours and given else ():
                length, wanted = (expression(n, names) for n in axis)
                if length != wanted:
                    yield f"{length} == {wanted}"

    return " && ".join(dict.fromkeys(tests())) or "true"
