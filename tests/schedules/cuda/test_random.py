import numpy as np
import pytest

from te_ops import lang
from te_ops._frontend.philox import MULTIPLIERS, ROUNDS
from tests.philox import uniform
from tests.schedules.cuda.harness import SMALL, Built, check

SEED = np.array(-0x243F6A88_85A308D3)


def noisy(x, row, seed):
    return x + row + lang.random(seed, x.shape, stream=5)


@pytest.mark.parametrize(("shape", "order"), [((20, 64), "C"), ((20, 67), "C"), ((48, 20), "F")])
def test_a_value_depends_only_on_its_position_in_c_order(shape, order):
    arrays = np.zeros(shape, "float32", order), np.zeros(shape[1], "float32"), SEED
    check(noisy, [uniform(SEED, shape, 5)], *arrays, config=SMALL)


def test_positions_go_past_32_bits():
    def around(seed):
        return lang.random(seed, (2**35,))[2**34 - 37 : 2**34 + 40]

    check(around, [uniform(SEED, (77,), start=2**34 - 37)], SEED)


def test_four_elements_share_a_block():
    x = np.zeros((512, 1024), "float32")
    source = Built(noisy, x, x[0], SEED).source
    elements = source.count("__fmul_rn(")
    assert 0 < source.count(str(MULTIPLIERS[0])) <= ROUNDS * elements // 4
