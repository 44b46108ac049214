"""Softmax, normalisations, losses, pooling and convolutions."""

import numpy as np
import torch
import tvm
from torch.nn import functional as F
from tvm import tirx, topi

from tests.frontend.topi_repairs.cases import ALL, FINITE, NUMBERS, case, in_torch

IMAGE, CHANNELS = (2, 4, 7, 8), (4,)
SIZES = {1: (2, 4, 9), 2: IMAGE, 3: (1, 4, 5, 4, 5)}


def layer(name, inputs, call, reference, **options):
    options.setdefault("gradient", True)
    case(f"nn.{name}", inputs, call, in_torch(reference), "largest", **options)


for name in ("softmax", "fast_softmax", "log_softmax"):
    function = getattr(F, name.removeprefix("fast_"))
    layer(name, [(9, 13)], (0,), lambda x, f=function: f(x, 0))
layer(
    "softmax of a long row",
    [(1, 70_000)],
    (),
    lambda x: x.softmax(1),
    values=("tiny",),
    gradient=False,
)
layer(
    "log_softmax of a long row",
    [(1, 70_000)],
    (),
    lambda x: x.log_softmax(1),
    values=("tiny",),
    gradient=False,
)


def _standardised(x, axes):
    """PyTorch's own norms lose digits to a large mean, even in float64."""
    centred = x - x.mean(axes, keepdim=True)
    return centred / (centred.square().mean(axes, keepdim=True) + 1e-5).sqrt()


def _by_channel(y, gamma, beta):
    return y * gamma[:, None, None] + beta[:, None, None]


NORMED = [IMAGE, CHANNELS, CHANNELS]
layer(
    "layer_norm",
    [IMAGE, (7, 8), (7, 8)],
    ([-2, -1],),
    lambda x, g, b: _standardised(x, (2, 3)) * g + b,
)
layer(
    "instance_norm",
    NORMED,
    (1, [2, 3]),
    lambda x, g, b: _by_channel(_standardised(x, (2, 3)), g, b),
)
layer(
    "group_norm",
    NORMED,
    (2, 1, [2, 3]),
    lambda x, g, b: _by_channel(_standardised(x.view(2, 2, -1), 2).view(IMAGE), g, b),
)
layer(
    "group_norm last",
    [(2, 5, 4), CHANNELS, CHANNELS],
    (2, -1, [1]),
    lambda x, g, b: _standardised(x.view(2, 5, 2, 2), (1, 3)).view(2, 5, 4) * g + b,
)
layer("rms_norm", [IMAGE, (8,)], ([3],), lambda x, g: F.rms_norm(x, (8,), g, 1e-5))
layer("lrn", [IMAGE], (3, 1, 0.1, 0.75, 2.0), lambda x: F.local_response_norm(x, 3, 0.1, 0.75, 2))


def _batch_norm(x, gamma, beta, mean, variance):
    """TOPI's running variance takes the biased one."""
    y = _by_channel(_standardised(x, (0, 2, 3)), gamma, beta)
    return y, mean.lerp(x.mean((0, 2, 3)), 0.1), variance.lerp(x.var((0, 2, 3), correction=0), 0.1)


layer(
    "batch_norm",
    [*NORMED, CHANNELS, CHANNELS],
    lambda f, *xs: f(*xs, training=True),
    _batch_norm,
    values=FINITE,
    gradient=False,
)
layer(
    "batch_norm for inference",
    [*NORMED, CHANNELS, CHANNELS],
    lambda f, x, g, b, m, v: f(x, g, b, m, topi.abs(v)),
    lambda x, g, b, m, v: (
        _by_channel((x - m[:, None, None]) / (v.abs()[:, None, None] + 1e-5).sqrt(), g, b),
        m,
        v.abs(),
    ),
)
layer("scale_shift_nchw", NORMED, (), _by_channel, wraps=True)
layer("scale_shift_nhwc", [IMAGE, (8,), (8,)], (), lambda x, g, b: x * g + b, wraps=True)
layer(
    "scale_shift_nchwc",
    [(1, 2, 3, 3, 4), (2, 4), (2, 4)],
    (),
    lambda x, g, b: x * g[:, None, None] + b[:, None, None],
    wraps=True,
)
TARGETS = np.where(np.arange(900) % 7, np.arange(900) % 3, -100)
for how in ("none", "sum", "mean"):
    layer(
        f"nll_loss {how}",
        [(900, 3), TARGETS, (3,)],
        lambda f, x, t, w, how=how: f(topi.abs(x), t, topi.abs(w), how, -100),
        lambda x, t, w, how=how: F.nll_loss(x.abs(), t, w.abs(), reduction=how),
        gradient=False,
    )
SCALE, ZERO = np.array([0.25], "float32"), np.array([3], "int32")
INT8 = tirx.const(topi.nn.SQNN_INT8)
layer(
    "simulated_quantize",
    [(67,), SCALE, ZERO],
    lambda f, x, s, z: f(x, INT8, s, z),
    lambda x, s, z: ((x / s).round() + z).clamp(-128, 127),
    gradient=False,
)
layer(
    "simulated_dequantize",
    [(67,), SCALE, ZERO],
    lambda f, x, s, z: f(x, INT8, s, z),
    lambda x, s, z: (x - z) * s,
    gradient=False,
)
case("nn.lstm", [(2, 1, 3), (8, 3), (8, 2)], (), None, takes=())

# Pooling. An average of integers is truncated, as in PyTorch.

AVERAGE = {"takes": NUMBERS, "integers": np.trunc}
for d, shape in SIZES.items():
    window = [3] * d, [2] * d, [1] * d, [1] * 2 * d
    for counts in (True, False):
        layer(
            f"pool{d}d avg, counting padding: {counts}",
            [shape],
            lambda f, x, window=window, counts=counts: f(
                x, *window, "avg", True, count_include_pad=counts
            ),
            lambda x, d=d, counts=counts: getattr(F, f"avg_pool{d}d")(x, 3, 2, 1, True, counts),
            **AVERAGE,
        )
    layer(
        f"pool{d}d max",
        [shape],
        (*window, "max", True),
        lambda x, d=d: getattr(F, f"max_pool{d}d")(x, 3, 2, 1, ceil_mode=True),
        takes=ALL,
    )
    for kind, options in (("avg", AVERAGE), ("max", {"takes": ALL})):
        name = "adaptive_pool" + ("" if d == 2 else f"{d}d")
        layer(
            f"{name} {kind}",
            [shape],
            ([3] * d, kind),
            lambda x, d=d, kind=kind: getattr(F, f"adaptive_{kind}_pool{d}d")(x, 3),
            **options,
        )
layer(
    "pool2d dilated max",
    [IMAGE],
    ([2, 3], [1, 2], [2, 1], [1, 0, 1, 0], "max", False, "NHWC"),
    lambda x: F.max_pool2d(x.permute(0, 3, 1, 2), (2, 3), (1, 2), (1, 0), (2, 1)).permute(
        0, 2, 3, 1
    ),
)
layer(
    "global_pool avg", [(1, 2, 40, 40)], ("avg",), lambda x: x.mean((2, 3), keepdim=True), **AVERAGE
)
layer("global_pool max", [IMAGE], ("max",), lambda x: x.amax((2, 3), keepdim=True), takes=ALL)


def _pool_grad(name, stride, padding, ceil_mode=False, counts=True):
    def pool(x):
        if name == "max":
            return F.max_pool2d(x, 3, stride, padding, ceil_mode=ceil_mode)
        return F.avg_pool2d(x, 3, stride, padding, ceil_mode, counts)

    def reference(dy, x):
        return torch.autograd.grad(pool(x.requires_grad_()), x, dy)

    settings = [3, 3], [stride] * 2, [padding] * 4, name, ceil_mode, counts
    shape = tuple(pool(torch.zeros(IMAGE)).shape)
    # Among several NaNs PyTorch picks the last.
    options = {"values": FINITE, "wraps": True} if name == "max" else {}
    layer(f"pool_grad {settings}", [shape, IMAGE], settings, reference, gradient=False, **options)


_pool_grad("max", 1, 0)
_pool_grad("max", 2, 1, True)
_pool_grad("avg", 2, 1, True)
_pool_grad("avg", 1, 1, False, False)

# Convolutions. The reference sees NCHW and OIHW.


def _moved(x, layout, to):
    return x.permute(*map(layout.index, to))


def conv(name, arguments, data="NCHW", kernel="OIHW", groups=1, stride=2, **options):
    """`arguments` follow the tensors, and get the dtype if they have a place for it."""
    d = len(data) - 2
    planar, filters = "NC" + "DHW"[-d:], "OI" + "DHW"[-d:]
    extents = dict(zip(planar, SIZES[d], strict=True))
    taps = {"O": 4, "I": 4 // groups, "D": 3, "H": 3, "W": 3}

    def reference(x, w):
        x, w = _moved(x, data, planar), _moved(w, kernel, filters)
        if "transpose" in name:
            y = getattr(F, f"conv_transpose{d}d")(x, w, None, stride, 1, 1, groups)
        else:
            y = getattr(F, f"conv{d}d")(x, w, None, stride, 1, 1, groups)
        return _moved(y, planar, data)

    def call(function, x, w):
        return function(x, w, *(str(x.dtype) if a is DTYPE else a for a in arguments))

    shapes = [tuple(extents[a] for a in data), tuple(taps[a] for a in kernel)]
    layer(
        name,
        shapes,
        call,
        reference,
        **{"wraps": True, "values": FINITE, "gradient": False, **options},
    )


DTYPE, PLAIN = object(), (2, 1, 1)
conv("conv", (*PLAIN, 2, "NCHW"), groups=2, gradient=True)
conv("conv1d", PLAIN, "NCW", "OIW")
conv("conv1d_ncw", PLAIN, "NCW", "OIW")
conv("conv1d_nwc", PLAIN, "NWC", "WIO")
conv("group_conv1d_ncw", (*PLAIN, 2), "NCW", "OIW", 2)
conv("group_conv1d_nwc", (*PLAIN, 2), "NWC", "WIO", 2)
conv("conv2d", PLAIN)
conv("conv2d_nchw", PLAIN)
conv("conv2d_nhwc", (*PLAIN, DTYPE), "NHWC", "HWIO")
conv("conv2d_hwcn", PLAIN, "HWCN", "HWIO")
conv("group_conv2d_nchw", (*PLAIN, 2), groups=2)
conv("group_conv2d_nhwc", (*PLAIN, 2), "NHWC", "HWIO", 2)
conv("depthwise_conv2d_nchw", PLAIN, groups=4)
conv("depthwise_conv2d_nhwc", PLAIN, "NHWC", "HWOI", 4)
conv("conv3d_ncdhw", (*PLAIN, 1), "NCDHW", "OIDHW")
conv("conv3d_ndhwc", (*PLAIN, 1, DTYPE), "NDHWC", "DHWIO")
conv("conv1d_transpose_ncw", (2, 1, DTYPE, 1), "NCW", "OIW")
conv("group_conv1d_transpose_ncw", (2, 1, DTYPE, 1, 2), "NCW", "OIW", 2)
conv("conv2d_transpose_nchw", ((2, 2), 1, DTYPE, (1, 1)))
conv("group_conv2d_transpose_nchw", ((2, 2), 1, DTYPE, (1, 1), 2), groups=2)
conv("conv3d_transpose_ncdhw", ((2,) * 3, 1, DTYPE, (1,) * 3), "NCDHW", "OIDHW")
conv("group_conv3d_transpose_ncdhw", ((2,) * 3, 1, DTYPE, (1,) * 3, 2), "NCDHW", "OIDHW", 2)
conv("conv2d_winograd_nhwc", (1, 1, 1, DTYPE), "NHWC", "HWIO", stride=1)
conv("conv2d_winograd_nchw", (1, 1, 1, DTYPE), stride=1)


def _for_a_target(function, x, w, *options):
    with tvm.target.Target("llvm"):
        return function(x, w, *PLAIN, "NCHW2c", "NCHW2c", str(x.dtype), *options)


def _blocked(x, w):
    """From NCHW2c and OIHW2i2o, to NCHW2c."""
    y = F.conv2d(
        x.permute(0, 1, 4, 2, 3).flatten(1, 2),
        w.permute(0, 5, 1, 4, 2, 3).reshape(4, 4, 3, 3),
        None,
        2,
        1,
    )
    return y.unflatten(1, (2, 2)).permute(0, 1, 3, 4, 2)


SUMS = {"wraps": True, "values": FINITE, "gradient": False}
layer(
    "conv2d_NCHWc",
    [(1, 2, 5, 5, 2), (2, 2, 3, 3, 2, 2)],
    _for_a_target,
    _blocked,
    **SUMS,
)
OFFSETS = np.ones((2, 18, 5, 6), "float32")
layer(
    "deformable_conv2d_nchw",
    [IMAGE, OFFSETS, (4, 4, 3, 3)],
    lambda f, x, o, w: f(x, o, w, 1, 0, 1, 1, 1, str(x.dtype)),
    lambda x, _, w: F.conv2d(F.pad(x[..., 1:, 1:], (0, 1, 0, 1)), w),
    **SUMS,
)
layer(
    "correlation_nchw",
    [IMAGE, IMAGE],
    (1, 0, 1, 1, 0, True),
    lambda a, b: (a * b).mean(1, keepdim=True),
    integers=np.trunc,
    wraps=True,
)
SIGNS = [np.random.default_rng(seed).choice([-1, 1], (3, 64)).astype("float32") for seed in (0, 1)]
case(
    "nn.binary_dense",
    SIGNS,
    lambda f, *xs: f(*map(topi.nn.binarize_pack, xs)),
    lambda a, b: a @ b.T,
)
BITS = [np.random.default_rng(seed).integers(4, size=(3, 64), dtype="uint32") for seed in (0, 1)]
case("nn.bitserial_dense", BITS, (2, 2, "uint32", "int16", False), lambda a, b: a @ b.T)


def _transformed(function, x, w):
    """The weights become (tile, tile, I, O), which 16 bits would not hold."""
    dtype = "float64" if str(x.dtype) == "float64" else "float32"
    g = topi.nn.winograd_transform_matrices(4, 3, dtype)[2]
    tiles = topi.einsum("oihw,ah,bw->abio", w.astype(dtype), g, g)
    return function(x, tiles, 1, 1, 1, str(x.dtype))


layer(
    "conv2d_winograd_nchw_without_weight_transform",
    [IMAGE, (3, 4, 3, 3)],
    _transformed,
    lambda x, w: F.conv2d(x, w, None, 1, 1),
    **SUMS,
)
case(
    "nn.conv2d_winograd_nhwc_without_weight_transform",
    [IMAGE, (6, 6, 3, 8)],
    (1, 1, 1, "float32"),
    None,
    takes=(),
)


def _depthwise_gradient(of_input):
    def reference(first, dy):
        x, w = (torch.zeros(shape, dtype=dy.dtype, requires_grad=True) for shape in (PICTURE, TAPS))
        x, w = (x, first) if of_input else (first, w)
        y = F.conv2d(x.permute(0, 3, 1, 2), w.permute(2, 3, 0, 1), None, 2, 1, groups=4)
        return torch.autograd.grad(y, x if of_input else w, dy.permute(0, 3, 1, 2))

    name, given, wanted = ("input", TAPS, PICTURE) if of_input else ("weight", PICTURE, TAPS)
    layer(
        f"depthwise_conv2d_backward_{name}_nhwc",
        [given, HALVED],
        (HALVED, wanted, 2, 1),
        reference,
        **SUMS,
    )


PICTURE, HALVED, TAPS = (2, 7, 7, 4), (2, 4, 4, 4), (3, 3, 4, 1)
_depthwise_gradient(True)
_depthwise_gradient(False)
layer(
    "deformable_conv2d_nhwc",
    [PICTURE, np.ones((2, 5, 5, 18), "float32"), (3, 3, 4, 4)],
    lambda f, x, o, w: f(x, o, w, 1, 0, 1, 1, 1, str(x.dtype)),
    lambda x, _, w: F.conv2d(
        F.pad(x.permute(0, 3, 1, 2)[..., 1:, 1:], (0, 1, 0, 1)), w.permute(3, 2, 0, 1)
    ).permute(0, 2, 3, 1),
    **SUMS,
)
PLANES = np.random.default_rng(0).integers(4, size=(2, 1, 32, 3, 3), dtype="uint32")
for layout, data, kernel in (
    ("nchw", (0, 1, 2, 3), (0, 1, 2, 3)),
    ("nhwc", (0, 2, 3, 1), (2, 3, 1, 0)),
):
    case(
        f"nn.bitserial_conv2d_{layout}",
        [PLANES[0].transpose(data), PLANES[1].transpose(kernel)],
        (1, 0, 2, 2, "uint32", "int16", False),
        lambda *_: (PLANES[0] * PLANES[1]).sum(keepdims=True),
    )
case("nn.conv2d_winograd_weight_transform", [(2, 2, 3, 3)], (4,), None, takes=())
case("nn.conv3d_winograd_weight_transform", [(2, 2, 3, 3, 3)], (4,), None, takes=())
BLOCKED = [(1, 2, 5, 5, 2), (2, 2, 3, 3, 2, 2)]
layer(
    "conv2d_NCHWc_OIHWo",
    [BLOCKED[0], (2, 4, 3, 3, 2)],
    _for_a_target,
    lambda x, w: _blocked(x, w.unflatten(1, (2, 2)).permute(0, 1, 3, 4, 2, 5)),
    **SUMS,
)
layer(
    "conv2d_NCHWc_int8",
    [BLOCKED[0], (2, 2, 3, 3, 1, 2, 2)],
    lambda f, x, w: _for_a_target(f, x, w, 2),
    lambda x, w: _blocked(x, w[:, :, :, :, 0].mT),
    **SUMS,
)
case("nn.depthwise_conv2d_NCHWc", BLOCKED, _for_a_target, None, takes=())
