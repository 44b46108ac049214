"""One kernel of a catalogue op serves every shape."""

import numpy as np
import pytest

import te_ops
from examples.batch_norm import batch_norm
from examples.layer_norm import layer_norm
from examples.softmax import softmax
from examples.swish import swish
from te_ops import Spec
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload
from te_ops.ops._norm import layer, shards
from te_ops.ops._qat import activations, learnable, weights
from te_ops.ops._quantize.observer import Observer
from tests.frontend.extents.support import outcome
from tests.symbolic.kernels import Variant

SIZES = {"n": 3, "h": 6, "w": 7, "c": 37}
#: They are compiled for the length of their rows.
BY_ROW = ("top_k", "top_k_grad")


def named(case):
    """The specs of a case that was drawn for `SIZES`."""
    names = {extent: name for name, extent in SIZES.items()}
    arrays = (np.float32(x) if isinstance(x, float) else x for x in case.inputs)
    return [
        None if x is None else Spec([names.get(n, n) for n in np.shape(x)], np.asarray(x).dtype)
        for x in arrays
    ]


def assert_assumes_nothing(op, specs):
    found = outcome(op, specs, {**SIZES, "k": 2})
    assert (found.refined, found.conditions, found.traced.graph.faults) == ({}, {}, {})


@pytest.mark.parametrize("name", [name for name in RECORDS if name not in BY_ROW])
def test_assumes_nothing(name):
    for layout, dtype in (("NHWC", "float32"), ("NCHW", "float16")):
        case = RECORDS[name].case(Workload(tuple(SIZES.values()), layout, dtype))
        assert_assumes_nothing(RECORDS[name].op.bind(**case.attributes), named(case))


def test_top_k_fixes_only_the_length_of_a_row():
    op = te_ops.vjp(te_ops.ops.top_k).bind(k=5)
    found = outcome(op, [Spec(("n", "c"), "float32"), Spec(("n", 5), "float32")], SIZES)
    assert (found.refined, found.conditions) == ({"c": 37}, {})


@pytest.mark.parametrize(
    ("op", "vectors"), [(softmax, 0), (swish, 0), (layer_norm, 2), (batch_norm, 2)]
)
def test_the_examples_and_their_gradients_assume_nothing(op, vectors):
    x, c = Spec(tuple("nhwc"), "float32"), Spec(("c",), "float32")
    assert_assumes_nothing(te_ops.vjp(op), [x, *[c] * vectors, x])


def layer_calls(x, axis):
    """What the PyTorch layers call, with a grid for the whole tensor or for each channel."""
    c, one, scalar = Spec(("c",), "float32"), Spec((1,), "float32"), Spec((), "float32")
    flag, count, mask = Spec((1,), "int64"), Spec((), "int64"), Spec(x.shape, "bool", order=x.order)
    weight = Spec(("c", "k", "h", "w"), "float32", order=x.order)
    message, messages = Spec((3, "c"), "float64"), Spec(("k", 3, "c"), "float64")

    def state(group, grid):
        return flag, flag, one, group, group, grid, Spec(grid.shape, "int32")

    whole = state(scalar, one)
    own, used = (whole, scalar) if axis is None else (state(c, c), c)
    codes, epsilon, skip = {"codes": (0, 255)}, {"epsilon": 1e-5}, {"skip_nonfinite": True}
    observer = {"observer": tuple(Observer(0, 255, 0.01, True, False, 0))}
    norm = {**epsilon, "training": True, "relu": True}
    yield layer.batch_norm_training, (x, c, c, c, c, count, scalar), epsilon | skip
    yield layer.batch_norm_inference, (x, c, None, c, c), epsilon | {"keep": True}
    wanted = {"training": True, "wanted": (True,) * 3}
    yield layer.batch_norm_backward, (x, x, c, c, c), epsilon | wanted
    yield shards.shard_moments, (x,), {}
    yield shards.normalise_shard, (x, messages, c, c, c, c, count, None), epsilon | skip
    yield shards.shard_sums, (x, x, c, c), epsilon
    yield shards.shard_gradient, (x, x, message, c, c, c), epsilon
    options = observer | skip | {"axis": axis}
    yield activations.quantize_activation, (x, x, *own), options | {"relu": True, "with_mask": True}
    yield activations.quantize_activation_grad, (mask, x), {}
    inputs = x, c, c, c, c, c, c, count, scalar, *whole
    yield activations.normalise_and_quantize, inputs, observer | norm | skip
    inputs = x, x, c, c, c, c, c, scalar, scalar
    yield activations.normalise_and_quantize_grad, inputs, codes | norm | {"with_bias": True}
    yield learnable.learn_and_quantize, (x, one, *own), options
    grid = {"quant_min": 0, "quant_max": 255, "axis": axis}
    yield learnable.learn_and_quantize_grad, (x, x, used, used, scalar), grid
    yield weights.weight_range, (weight,), {}
    yield weights.observe_weight, (c, c, c, c, *own), observer | {"axis": axis and 0}
    yield weights.round_weight, (weight, c, c, c, c), codes | {"dtype": "float32"}
    yield weights.round_weight_grad, (weight, weight, c, c, c, c), codes


@pytest.mark.parametrize(("order", "axis"), [(None, None), ((0, 2, 3, 1), 1)])
def test_the_ops_of_the_layers_assume_nothing(order, axis):
    for op, specs, attributes in layer_calls(Spec(tuple("nchw"), "float32", order=order), axis):
        assert_assumes_nothing(op.bind(**attributes), specs)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("fused_batch_norm", "NCHW"),
        ("fused_batch_norm_grad", "NHWC"),
        ("matrix_diag_part", "NHWC"),
        ("reduction_layer", "NHWC"),
    ],
)
def test_matches_its_reference_at_other_extents(name, layout):
    record = RECORDS[name]
    case = record.case(Workload(tuple(SIZES.values()), layout))
    variant = Variant(record.op.bind(**case.attributes), named(case), SIZES)
    for size in ((2, 1, 1, 1), (2, 9, 11, 3), (5, 23, 19, 18)):
        case = record.case(Workload(size, layout))
        outputs = variant.at(**dict(zip(SIZES, size, strict=True)))(*case.inputs)
        assert record.mismatch(outputs, record.expected(case)) is None, size


def test_the_pivot_keeps_the_variance_of_short_and_long_channels():
    op = layer.batch_norm_training.bind(epsilon=1e-5, skip_nonfinite=False)
    variant = Variant(op, [Spec(("n", 3), "float32"), *[None] * 6], {"n": 7})
    for n in (5, 2048, 30_000):
        x = np.random.default_rng(n).normal(1e4, 1, (n, 3)).astype("float32")
        variance = variant.at(n=n)(x, *[None] * 6)[2]
        np.testing.assert_allclose(variance, x.astype("float64").var(0), rtol=1e-5)
