"""A seeded sample of random programs, and some that failed. `campaign.py` makes longer runs."""

import pytest

from tests.programs.cpu import Cpu
from tests.programs.program import Input, Program
from tests.programs.resizing import Resizable
from tests.programs.trials import TRIALS, check_resized_values, check_values
from tests.targets import TARGETS


@pytest.mark.parametrize("seed", range(18))
def test_random_programs_compute_what_numpy_does(seed):
    TRIALS["cpu"].run(seed)


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_have_pytorchs_gradients(seed):
    TRIALS["cpu-gradients"].run(seed)


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_compile_for_aarch64_and_avx512(seed):
    TRIALS["cross"].run(seed)


@pytest.mark.parametrize("kind", ["cpu-dynamic", "cpu-dynamic-gradients"])
def test_one_kernel_of_a_random_program_serves_other_sizes(kind):
    tally = TRIALS[kind].run(0)
    assert tally["kernels run at other sizes"] >= 5 and not tally["fell back to fixed kernels"]


def test_a_gather_by_the_idle_lanes_of_an_index_stays_in_its_array():
    """They were poison, so LLVM dropped their clamp, and the process crashed."""
    steps = [
        Input(shape=(31, 31), dtype="float32", order=None, fill="normal", seed=365),
        ("argmax", [0], 0, False),
        Input(shape=(17,), dtype="int64", order=None, fill="normal", seed=265),
        ("take", [1, 2], 0, "wrap"),
        ("argmax", [3], 0, False),
    ]
    for target in TARGETS:
        check_values(Program(steps, results=[4]), Cpu(target, {"vectors": 8, "jam": 2}))


def test_a_remainder_by_the_idle_lanes_of_a_padded_load():
    """They were poison, and the kernel wrote past the end of an output."""
    steps = [
        Input(shape=(62, 4, 4), dtype="uint16", order=None, fill="normal", seed=432),
        ("broadcast_to", [0], (3, 62, 4, 4)),
        ("transpose", [1], (2, 3, 1, 0)),
        ("concatenate", [0, 0], 1),
        ("concatenate", [0, 0], 0),
        ("prod", [4], (0,), True),
        ("floor_mod", [4, 5]),
        ("pad", [6], ((0, 2), (0, 0), (0, 0)), 2),
    ]
    check_values(Program(steps, results=[2, 3, 7]), Cpu())


def test_a_shuffled_load_of_booleans_that_lies_outside_its_array():
    """Its zeros were booleans, and not their bytes, so the kernel did not compile."""
    x = Input(shape=(1031, 18), dtype="bool", order=(0, 1), fill="wild", seed=227)
    steps = [x, ("repeat", [0], 3, 1), ("sum", [1], (1,), True), ("sum", [2], (0,), False)]
    case = Resizable(Program(steps, [3]), [(1031, 18), (12, 26)], apart=True, exact_hints=True)
    assert check_resized_values(case, Cpu(wide=True)).tally["other sizes run"] == 1
