"""A seeded sample of the sweep, and that it has a row for each function that has a rule."""

import random

from te_ops._frontend.extent_guards.topi_rules import RULES
from tests.frontend.extents.sweep import ROWS, fault


def test_a_sample_agrees_with_fixed_extents():
    faults = {case.name: fault(case, "float32") for case in random.Random(0).sample(ROWS, 8)}
    assert faults == dict.fromkeys(faults)


def test_every_rule_has_a_row():
    steps_of_others = {"nn.softmax_common", "nn.add"}
    assert RULES.keys() - {case.function for case in ROWS} == steps_of_others
