"""The kinds of trial: what each draws, and what it checks."""

from collections import Counter
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import hypothesis
from hypothesis import strategies as st

import te_ops
from tests.programs.arm import arms
from tests.programs.cpu import cpus
from tests.programs.cuda import gpus
from tests.programs.resizing import resizables
from tests.programs.strategies import programs
from tests.programs.variants import check_sizes

#: After so many, Hypothesis spends most of its draws on slight variants of earlier ones.
ROUND = 10

# The largest are past the sizes from which the CPU's rules use threads, blocks and prefetches.
_CPU_SIZES = (64, 64, 1000, 1000, 1000, 20_000, 20_000, 20_000, 20_000, 300_000)
_CUDA_SIZES = (64, 1000, 1000, 1000, 20_000, 20_000, 60_000)
_GRADIENT_SIZES = (64, 64, 1000, 1000, 20_000)

#: Each with the number that an ELF file has for its architecture.
_FOREIGN = {
    "generic": ("aarch64-linux-gnu", 183),
    "neoverse-v1": ("aarch64-linux-gnu", 183),
    "skylake-avx512": ("x86_64-linux-gnu", 62),
    "sapphirerapids": ("x86_64-linux-gnu", 62),
}


class Outcome(NamedTuple):
    explanation: str
    #: The ranges that the outputs were held to.
    expected: list
    #: Further counts, for a campaign's tally.
    tally: Mapping[str, int] = MappingProxyType({})


class Case(NamedTuple):
    op: te_ops.Op
    arrays: list
    expected: list


def _values(program):
    return Case(program.op(), program.inputs(), program.expected())


def _gradients(program):
    from tests.programs.gradients import cotangents_and_gradients

    cotangents, expected = cotangents_and_gradients(program)
    return Case(te_ops.vjp(program.op()), program.inputs() + cotangents, expected)


def check_values(program, device):
    case = _values(program)
    return Outcome(device.check(*case), case.expected)


def check_gradients(program, device):
    case = _gradients(program)
    return Outcome(device.check(*case), case.expected)


def check_resized_values(resizable, device):
    return Outcome(*check_sizes(resizable, device, _values))


def check_resized_gradients(resizable, device):
    return Outcome(*check_sizes(resizable, device, _gradients))


def check_compiles(program, device):
    built = device.build(program.op(), program.inputs())
    header = built.objects[0][:20]
    assert (header[:4], header[18]) == (b"\x7fELF", _FOREIGN[device.target["mcpu"]][1])
    return Outcome(built.explanation, [])


class Trial(NamedTuple):
    check: Callable
    programs: st.SearchStrategy
    devices: st.SearchStrategy

    def run(self, seed, *, check=None, shrink=True):
        """Check a round of programs, and return their tally. The same seed draws the same ones."""
        tally = Counter()
        phases = [hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink]

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=ROUND,
            phases=phases,
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(self.programs, self.devices)
        def trial(program, device):
            if outcome := (check or self.check)(program, device):
                tally.update(outcome.tally)

        trial()
        return tally


_differentiable = programs(_GRADIENT_SIZES, differentiable=True)
_small = programs((64, 1000, 1000, 20_000))
_resizable_gradients = resizables(programs((64, 1000), differentiable=True), 10_000)
_foreign = [{"kind": "llvm", "mtriple": t, "mcpu": cpu} for cpu, (t, _) in _FOREIGN.items()]

TRIALS = {
    "cpu": Trial(check_values, programs(_CPU_SIZES), cpus()),
    "cuda": Trial(check_values, programs(_CUDA_SIZES), gpus()),
    "arm": Trial(check_values, programs(_CPU_SIZES), arms()),
    "cpu-gradients": Trial(check_gradients, _differentiable, cpus()),
    "cuda-gradients": Trial(check_gradients, _differentiable, gpus()),
    "arm-gradients": Trial(check_gradients, _differentiable, arms()),
    "cpu-dynamic": Trial(check_resized_values, resizables(_small, 60_000), cpus()),
    "cuda-dynamic": Trial(check_resized_values, resizables(_small, 20_000), gpus()),
    "cpu-dynamic-gradients": Trial(check_resized_gradients, _resizable_gradients, cpus()),
    "cuda-dynamic-gradients": Trial(check_resized_gradients, _resizable_gradients, gpus()),
    "cross": Trial(check_compiles, programs(_CPU_SIZES), cpus(_foreign)),
}
