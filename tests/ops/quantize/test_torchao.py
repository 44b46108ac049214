"""The quantisers that follow torchao have its bits, in values and in gradients.

With TE_OPS_TEST_TORCHAO=full every variant runs in both dtypes, on many more rows.
"""

import os

import numpy as np
import pytest

import te_ops
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Case, Workload
from te_ops.testing import assert_close
from tests.symbolic.kernels import Variant

torch = pytest.importorskip("torch")
pytest.importorskip("torchao")

from benchmarks.torchao_quantizers import quantizer  # noqa: E402
from te_ops._bench.peers import from_torch  # noqa: E402
from te_ops.torch import wrap  # noqa: E402

FULL = os.environ.get("TE_OPS_TEST_TORCHAO") == "full"
WIDTH = 256
INT, WEIGHT, FLOAT8, BLOCK = (
    f"fake_quantize_{n}" for n in ("int", "int4_weight", "float8", "block")
)
BY_TOKEN = {"bits": 8, "group_size": None, "scheme": "asymmetric"}

#: Each with the dtype that it has in a short run, where None leaves it out.
VARIANTS = [
    (INT, {}, "bfloat16"),
    (INT, {"bits": 3, "group_size": 16, "eps": 1e-3}, None),
    (INT, {"bits": 8, "group_size": None, "scale_dtype": None}, None),
    (INT, {"group_size": 128, "scheme": "midpoint"}, "float32"),
    (INT, {"bits": 8, "scheme": "midpoint", "scale_dtype": None}, None),
    (INT, BY_TOKEN, None),
    (INT, BY_TOKEN | {"scale_dtype": None}, "bfloat16"),
    (INT, BY_TOKEN | {"bits": 2}, None),
    (WEIGHT, {"activation_dtype": "bfloat16"}, "float32"),
    (WEIGHT, {"group_size": 32}, "bfloat16"),
    (FLOAT8, {}, None),
    (FLOAT8, {"format": "e5m2", "amax_min": 1e-3, "amax_max": 1e6}, "float32"),
    (BLOCK, {}, "float32"),
    (BLOCK, {"scaling": "floor"}, None),
    (BLOCK, {"format": "mxfp8_e4m3"}, None),
    (BLOCK, {"format": "mxfp8_e4m3", "scaling": "floor"}, "bfloat16"),
    (BLOCK, {"format": "mxfp8_e5m2"}, None),
    (BLOCK, {"format": "mxfp8_e5m2", "scaling": "floor"}, None),
    (BLOCK, {"format": "nvfp4"}, "bfloat16"),
]
CASES = [
    pytest.param(
        name, attributes, dtype, id=" ".join(map(str, [name, *attributes.values(), dtype]))
    )
    for name, attributes, usual in VARIANTS
    for dtype in ("float32", "bfloat16")
    if FULL or dtype == usual
]


def rows_of_every_kind(random):
    """Rows by the kind of their values. Each kind is there at every magnitude."""
    powers = 2.0 ** np.arange(-150, 128, 1 if FULL else 3).repeat(8 if FULL else 1)[:, None]
    shape = len(powers), WIDTH

    def peaking_at(peak, values):
        values[:, ::16] = peak
        return values * powers

    def sprinkled(*values):
        chosen = random.choice(values, shape)
        return np.where(random.random(shape) < 0.005, chosen, random.normal(size=shape))

    rows = {
        "ordinary": random.normal(size=shape) * random.uniform(0.01, 30, (len(powers), 1)),
        "scaled": random.normal(size=shape) * powers / 8,
        "one-sided": random.uniform(1, 1.9, shape) * powers * random.choice([-1, 1], powers.shape),
        "constant": np.ones(shape) * powers,
        "zeros": random.choice([0.0, -0.0], shape),
        "sparse": sprinkled(0.0, -0.0) * (random.random(shape) < 0.05),
        "huge": sprinkled(3.38e38, -3.38e38),
        "infinite": sprinkled(np.inf, -np.inf),
        "NaN": sprinkled(np.nan),
    }
    # With these peaks a scale is a power of two, so that the other values fall on ties.
    for peak in (7.5, 8, 6, 127.5, 448, 57344):
        ties = random.integers(-32, 33, shape) / 2.0 ** random.integers(1, 12, shape)
        rows[f"ties under {peak}"] = peaking_at(peak, ties.clip(-peak, peak)) / 2**16
        nudged = peak * (1 + random.integers(-2, 60, (len(powers), WIDTH // 16)) * 2.0**-23)
        rows[f"peaks near {peak}"] = peaking_at(nudged, random.uniform(-peak, peak, shape)) / 2**16
    for low, high in ((-100, 155), (-4, 11)):
        ties = random.integers(2 * low, 2 * high, shape) / 2
        ties[:, 1::16] = low
        rows[f"ties from {low}"] = peaking_at(high, ties) / 2**8
    return rows


def with_gradient(function, x, dy):
    x = x.clone().requires_grad_()
    y = function(x)
    return from_torch(y.detach()), from_torch(*torch.autograd.grad(y, x, dy))


def extremes(name, attributes, x):
    """Where the gradient depends on the order of a sum."""
    if name == FLOAT8:
        return abs(x) == abs(x).amax(-1, keepdim=True)
    if attributes.get("activation_dtype") == "bfloat16":
        groups = x.view(-1, attributes.get("group_size", 128))
        low, high = groups.aminmax(dim=-1, keepdim=True)
        return ((groups == low) | (groups == high)).view(x.shape)
    groups = quantizer(FLOAT8, amax_min=1e-12)(x).view(-1, attributes.get("group_size", 128))
    # The terms of this sum go as x², so around here it overflows in some orders and not in others.
    may_overflow = (abs(x).amax(-1, keepdim=True).log2() - 63).abs() < 4
    return extremes(FLOAT8, {}, groups).view(x.shape) | extremes(FLOAT8, {}, x) | may_overflow


@pytest.mark.parametrize(("name", "attributes", "dtype"), CASES)
def test_values_and_gradients_have_torchaos_bits(name, attributes, dtype):
    random, record = np.random.default_rng(0), RECORDS[name]
    rows = rows_of_every_kind(random)
    x = torch.from_numpy(np.concatenate([*rows.values()])).to(getattr(torch, dtype))
    dy = torch.from_numpy(random.normal(size=x.shape) * 30 * (random.random(x.shape) < 0.9)).to(
        x.dtype
    )
    y, dx = with_gradient(wrap(record.op.bind(**attributes)), x, dy)
    their_y, their_dx = with_gradient(quantizer(name, **attributes), x, dy)
    (reference,) = record.expected(Case(from_torch(x), **attributes))
    has_sum = np.zeros(x.shape, bool)
    if name in (WEIGHT, FLOAT8):
        has_sum = extremes(name, attributes, x).numpy()
        # Every other element gets the sum times 0, so a zero has the sum's sign.
        dx, their_dx = (np.where(d == 0, np.zeros_like(d), d) for d in (dx, their_dx))

    count = len(x) // len(rows)
    for number, kind in enumerate(rows):
        part = slice(number * count, (number + 1) * count)
        plain = ~has_sum[part]
        for what, ours, theirs in (
            ("y", y[part], their_y[part]),
            ("the reference", reference[part], their_y[part]),
            ("dx", dx[part][plain], their_dx[part][plain]),
        ):
            assert record.mismatch(ours, theirs) is None, f"{what}, on rows that are {kind}"

    # The first rows are the ordinary ones. A sum's terms are as large as dy, and mostly cancel.
    ours, theirs = (d[:count][has_sum[:count]].astype("float64") for d in (dx, their_dx))
    allowed = 1e-5 if dtype == "float32" else 3e-2
    assert np.linalg.norm(ours - theirs) <= allowed * np.linalg.norm(theirs)


@pytest.mark.parametrize("name", [INT, WEIGHT, FLOAT8] if FULL else [INT])
def test_the_gradient_has_a_gradient(name):
    """It is linear in dy, but for its roundings, which pass a gradient straight through."""

    def second_order(quantize):
        x, dy, ddx = torch.randn(3, 4, WIDTH, generator=torch.manual_seed(0)).unbind()
        x, dy = x.requires_grad_(), (dy * 30).requires_grad_()
        (dx,) = torch.autograd.grad(quantize(x), x, dy, create_graph=True)
        return torch.autograd.grad(dx, dy, ddx)[0]

    ours, theirs = second_order(wrap(RECORDS[name].op)), second_order(quantizer(name))
    assert (ours - theirs).norm() <= (1e-5 if name == INT else 0.1) * theirs.norm()


def test_one_kernel_serves_any_number_of_rows():
    record = RECORDS[BLOCK]
    specs = [te_ops.Spec(("n", "t", "c"), "bfloat16"), None]
    variant = Variant(record.op, specs, {"n": 8, "t": 500, "c": 96})
    assert variant.refined == {"c": 96} and not variant.assumed.conditions
    for n, t in ((1, 1), (3, 17), (5, 701)):
        case = record.case(Workload((1, n, t, 96), dtype="bfloat16"))
        x = case.inputs[0][0]
        assert record.mismatch(variant.at(n=n, t=t)(x, None), record.expected(Case(x))) is None


def test_nvfp4_takes_a_scale_for_the_whole_tensor():
    x = torch.randn(40, WIDTH, generator=torch.manual_seed(0)) * torch.logspace(-9, 2, 40)[:, None]
    ours, theirs = wrap(RECORDS[BLOCK].op.bind(format="nvfp4")), quantizer(BLOCK, format="nvfp4")
    for tensor_scale in (x.abs().max() / 2688, torch.tensor(1e-4), torch.tensor(float("inf"))):
        assert_close(ours(x, tensor_scale).numpy(), theirs(x, tensor_scale).numpy(), exact=True)
    with pytest.raises(te_ops.Error, match="tensor_scale is for the format 'nvfp4'"):
        te_ops.ops.fake_quantize_block(x, tensor_scale)
