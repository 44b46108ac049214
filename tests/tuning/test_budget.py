import math

import pytest

from te_ops._tuning.budget import Budget


@pytest.mark.parametrize(
    ("trials", "share", "expected"),
    [(100, 0.5, 50), (100, 0.001, 4), (6, 0.9, 6), (3, 0.9, 3)],
)
def test_a_part_is_its_share_but_enough_to_be_of_use(trials, share, expected):
    whole = Budget(math.inf, trials)
    part = whole.part(share, least_trials=4)
    assert (part.trials, part.seconds) == (expected, math.inf)
    part.spend_trial()
    assert whole.trials == trials - 1
