import numpy as np
import pytest

import te_ops
from te_ops import lang
from te_ops.lang import topi
from tests.interop.test_stock import under_tvm
from tests.philox import philox, uniform
from tests.targets import TARGETS, target_name

SEED = np.array(0x243F6A88_85A308D3)
#: From Random123's `kat_vectors`: the counter, the key and the result.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


def noisy(x, row, seed):
    return x + row + lang.random(seed, x.shape, stream=-2)


@pytest.mark.parametrize("line", KNOWN_ANSWERS)
def test_the_reference_gives_the_published_answers(line):
    words = tuple(int(word, 16) for word in line.split())
    assert philox(words[:4], words[4:6]) == words[6:]


@pytest.mark.parametrize("target", TARGETS, ids=target_name)
@pytest.mark.parametrize(("shape", "order"), [((70, 100), "C"), ((70, 99), "C"), ((48, 5), "F")])
def test_a_value_depends_only_on_its_position_in_c_order(shape, order, target):
    arguments = np.zeros(shape, "float32", order), np.zeros(shape[1], "float32"), SEED
    kernel = te_ops.op(noisy).compile(*arguments, target=target)
    np.testing.assert_array_equal(kernel(*arguments), uniform(SEED, shape, -2), strict=True)
    assert ("out of their C order" in kernel.explain()) == (order == "F")


def test_positions_go_past_32_bits():
    def around(seed):
        numbers = lang.random(seed, (2**45,))
        return [numbers[middle - 37 : middle + 40] for middle in (2**32, 2**34, 2**44)]

    expected = [uniform(SEED, (77,), start=middle - 37) for middle in (2**32, 2**34, 2**44)]
    np.testing.assert_array_equal(te_ops.op(around)(SEED), expected)


def test_new_seeds_streams_and_sizes_compile_nothing(builds):
    op = te_ops.op(lambda x, s, t: x + lang.random(s, x.shape, stream=t).sum(0), dynamic=True)
    for seed, (rows, columns) in enumerate([(5, 37), (6, 50), (7, 43)], -1):
        x, stream = np.zeros((rows, columns), "float32"), np.array([2**63 + seed], "uint64")
        expected = x + uniform(seed, x.shape, stream[0]).sum(0)
        np.testing.assert_allclose(op(x, seed, stream), expected, rtol=1e-6)
    assert len(builds) == 1


def test_a_constant_seed_and_shapes_of_one_element_and_none():
    op = te_ops.op(lambda x: [lang.random(2**64 - 1, shape) for shape in ((), 3, (2, 0))])
    for actual, shape in zip(op(SEED), [(), (3,), (2, 0)], strict=True):
        np.testing.assert_array_equal(actual, uniform(-1, shape), strict=True)


def test_tvms_own_compiler_gives_the_same_numbers():
    (actual,) = under_tvm(lambda seed: lang.random(seed, (3, 7), stream=-2), SEED)
    np.testing.assert_array_equal(actual, uniform(SEED, (3, 7), -2))


@pytest.mark.parametrize("as_tensor", [False, True])
def test_dropouts_gradients_make_the_mask_again(as_tensor):
    torch = pytest.importorskip("torch")
    from te_ops.torch import wrap

    dropout = wrap(te_ops.op(lambda x, s: topi.where(lang.random(s, x.shape) >= 0.5, x * x, 0)))
    x, seed = torch.ones(9, 40, requires_grad=True), torch.tensor(7) if as_tensor else 7
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = dropout(x, seed)
    assert all(t.numel() == 1 or t.data_ptr() == x.data_ptr() for t in saved)
    seed += 1
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    for actual in (2 * y, first, second):
        np.testing.assert_array_equal(actual.detach(), 2 * (uniform(7, x.shape) >= 0.5))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda x: lang.random(x[0], 3), "`seed` must be an integer, got float32"),
        (lambda x: lang.random(x > 0, 3), "`seed` must have one element"),
        (lambda x: lang.random(None, 3), "`seed` must be a TE tensor"),
        (lambda x: lang.random(2**64, 3), "`seed` must fit in 64 bits"),
        (lambda x: lang.random(0, 3, stream=0.5), "`stream` must be an integer"),
        (lambda x: lang.random(0, x), "`shape` must hold integers"),
        (lambda x: lang.random(0, (2.5,)), "`shape` must hold integers"),
        (lambda x: lang.random(0, (2, -1)), "`shape` must have no negative extent"),
        (lambda x: lang.random(0, (2**32, 2**32)), "`shape` must have fewer than"),
    ],
)
def test_bad_arguments_are_named(draw, message):
    with pytest.raises(te_ops.Error, match=message):
        te_ops.op(draw)(np.zeros(2, "float32"))
