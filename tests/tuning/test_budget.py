import math

import pytest

from te_ops._tuning.budget import Budget


@pytest.mark.parametrize(
    ("trials", "share", "expected"),
    [(100, 0.5, 50), (100, 0.999, 92), (100, 0.001, 4), (6, 0.9, 4), (3, 0.9, 3)],
)
def test_a_large_kernel_leaves_some_trials_for_the_small(trials, share, expected):
    whole = Budget(math.inf, trials)
    part = whole.part(share, others=2, least_trials=4)
    assert (part.trials, part.seconds) == (expected, math.inf)
    part.spend_trial()
    assert whole.trials == trials - 1
