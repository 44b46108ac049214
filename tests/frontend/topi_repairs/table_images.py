"""Resizing, sampling, and the functions for detection."""

import math
from fractions import Fraction

import numpy as np
import torch
from torch.nn import functional as F

from tests.frontend.topi_repairs.cases import ALL, FINITE, NUMBERS, case, in_torch

IMAGE = (1, 2, 5, 6)
BLEND = {"error": "largest", "takes": NUMBERS, "values": FINITE, "gradient": True}


def _resize(name, shape, size, method, mode, corners):
    settings = [0.0] * 2 * len(size), size, "NC" + "DHW"[-len(size) :], method, mode
    reference = in_torch(lambda x: F.interpolate(x, size, mode=name, align_corners=corners))
    case(f"image.resize{len(size)}d {name} {mode} {size}", [shape], settings, reference, **BLEND)


_resize("linear", (1, 2, 7), (17,), "linear", "half_pixel", False)
_resize("bilinear", IMAGE, (8, 4), "linear", "half_pixel", False)
_resize("bilinear", IMAGE, (1, 9), "linear", "align_corners", True)
_resize("bicubic", IMAGE, (8, 11), "cubic", "half_pixel", False)
_resize("trilinear", (1, 1, 3, 4, 5), (5, 3, 7), "linear", "align_corners", True)
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "round_prefer_floor": lambda x: math.ceil(x - Fraction(1, 2)),
    "round_prefer_ceil": lambda x: math.floor(x + Fraction(1, 2)),
}
for name, rounded in ROUNDINGS.items():
    picks = [min(rounded(Fraction(i * 6, 12)), 5) for i in range(12)]
    case(
        f"image.resize2d nearest {name}",
        [IMAGE],
        ([0.0] * 4, (5, 12), "NCHW", "nearest_neighbor", "asymmetric", name),
        lambda x, picks=picks: x[..., picks],
    )
case("nn.upsampling", [IMAGE], (2, 3), lambda x: x.repeat(2, 2).repeat(3, 3))
case(
    "nn.upsampling bilinear",
    [IMAGE],
    (2, 2, "NCHW", "bilinear", True),
    in_torch(lambda x: F.interpolate(x, (10, 12), mode="bilinear", align_corners=True)),
    **BLEND,
)
case(
    "nn.upsampling3d",
    [(1, *IMAGE)],
    (2, 1, 2, "NCDHW", "nearest_neighbor", "asymmetric"),
    lambda x: x.repeat(2, 2).repeat(2, 4),
)


def _without_outside(x):
    """Cubic weights that fall outside are dropped, and the rest scaled to a sum of 1."""
    distance = np.abs((np.arange(9)[:, None] + 0.5) * 5 / 9 - 0.5 - np.arange(5))
    near, far = (np.polyval(p, distance) for p in ([1.25, -2.25, 0, 1], [-0.75, 3.75, -6, 3]))
    weights = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
    return np.einsum("dz,nczyx->ncdyx", weights / weights.sum(1, keepdims=True), x)


case(
    "image.resize3d cubic, inside only",
    [(1, 1, 5, 2, 2)],
    ([0.0] * 6, (9, 2, 2), "NCDHW", "cubic", "half_pixel", "", -0.75, 1),
    _without_outside,
    **BLEND | {"gradient": False},
)


def _crop(x, box, size, fill):
    rows, columns = (torch.linspace(box[d], box[d + 2], size[d], dtype=x.dtype) for d in (0, 1))
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)[None]
    inside = ((grid >= 0) & (grid <= 1)).all(-1)
    return torch.where(inside, F.grid_sample(x, grid * 2 - 1, align_corners=True), fill)


BOX = [0.25, 0.125, 1.25, 1.0]
case(
    "image.resize2d of a box",
    [IMAGE],
    (BOX, (4, 3), "NCHW", "linear", "tf_crop_and_resize", "", -0.75, 0, 1.0),
    in_torch(lambda x: _crop(x, BOX, (4, 3), 1.0)),
    **BLEND | {"gradient": False},
)
case(
    "image.crop_and_resize",
    [IMAGE, np.array([BOX], "float32"), np.zeros(1, "int32")],
    ((4, 3), "NCHW", "bilinear", 1.0),
    in_torch(lambda x, *_: _crop(x, BOX, (4, 3), 1.0)),
    **BLEND | {"gradient": False},
)
for corners in (True, False):
    case(
        f"image.affine_grid {corners}",
        [(2, 2, 3)],
        ((5, 300), corners),
        in_torch(
            lambda theta, corners=corners: F.affine_grid(theta, (2, 1, 5, 300), corners).permute(
                0, 3, 1, 2
            )
        ),
        "largest",
        values=FINITE,
        gradient=True,
    )


def _at_least(grid, x):
    return grid.astype("float64") if str(x.dtype) == "float64" else grid


GRID = np.random.default_rng(0).integers(-48, 49, (1, 2, 3, 4)).astype("float32") / 32 + 1 / 128
for method, padding in zip(
    ("bilinear", "nearest", "bicubic"), ("zeros", "reflection", "border"), strict=True
):
    case(
        f"image.grid_sample {method}",
        [IMAGE, GRID],
        lambda f, x, grid, m=method, p=padding: f(x, _at_least(grid, x), m, "NCHW", p, False),
        in_torch(
            lambda x, grid, m=method, p=padding: F.grid_sample(
                x, grid.permute(0, 2, 3, 1), m, p, False
            )
        ),
        "largest",
        values=FINITE,
    )


def _dilation(x, w):
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf), (3, 3), (2, 3)
    )
    return (windows + w[:, None, None]).max((4, 5))


case(
    "image.dilation2d_nchw",
    [IMAGE, (2, 3, 3)],
    (1, 1, 1),
    _dilation,
    "largest",
    values=FINITE,
    wraps=True,
)
case(
    "image.dilation2d_nhwc",
    [(1, 5, 6, 2), (3, 3, 2)],
    (1, 1, 1),
    lambda x, w: _dilation(x.transpose(0, 3, 1, 2), w.transpose(2, 0, 1)).transpose(0, 2, 3, 1),
    "largest",
    values=FINITE,
    wraps=True,
)

# Regions. The samples of this one fall on whole pixels.

REGION = np.array([[0, 0.5, 0.5, 4.5, 4.5]], "float32")
for ratio in (2, -1):
    case(
        f"vision.roi_align with ratio {ratio}",
        [IMAGE, REGION],
        (2, 1.0, "avg", ratio),
        in_torch(lambda x, _: F.avg_pool2d(x[..., 1:5, 1:5], 2)),
        "largest",
        values=FINITE,
    )
case(
    "vision.roi_align max",
    [(1, 5, 6, 2), REGION],
    (2, 1.0, "max", 2, False, "NHWC"),
    lambda x, _: x[:, 1:5, 1:5].reshape(1, 2, 2, 2, 2, 2).max((2, 4)),
    "largest",
    values=FINITE,
)
case(
    "vision.roi_pool",
    [IMAGE, np.array([[0, 1, 1, 4, 4]], "float32")],
    (2, 1.0),
    in_torch(lambda x, _: F.max_pool2d(x[..., 1:5, 1:5], 2)),
    "element",
)


def _decoded(logits, shifts, anchors):
    """Anchors are (left, top, right, bottom), and boxes (top, left, bottom, right)."""
    shifts, (low, high) = shifts.view(1, 3, 4) * 0.125, anchors.split(2, -1)
    centre, size = (
        (low + high) / 2 + shifts[..., :2] * (high - low),
        shifts[..., 2:].exp() * (high - low),
    )
    return torch.cat(
        [(centre - size / 2).flip(-1), (centre + size / 2).flip(-1)], -1
    ), logits.softmax(1)


case(
    "vision.multibox_transform_loc",
    [(1, 4, 3), (1, 12), (1, 3, 4)],
    ([0.125] * 4,),
    in_torch(_decoded),
    "largest",
    values=("ordinary", "tiny"),
)

# Suppression, of boxes whose areas are beyond float16.

_rng = np.random.default_rng(1)
_corners = _rng.integers(0, 3, (12, 2)) * 128
BOXES = np.hstack([_corners, _corners + _rng.integers(3, 6, (12, 2)) * 128]).astype("float32")
SCORES = (_rng.permutation(12).astype("float32") + 1) / 16
DETECTIONS = np.hstack([np.arange(12)[:, None] % 2, SCORES[:, None], BOXES])[None].astype("float32")


def _kept(candidates, most=12):
    def overlap(a, b):
        shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod()
        return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)

    kept = []
    for i in sorted(candidates, key=lambda i: -SCORES[i]):
        if len(kept) < most and all(overlap(BOXES[i], BOXES[j]) < 0.45 for j in kept):
            kept.append(i)
    return kept


def _padded(rows, fill=-1, count=12):
    rows = np.array(rows)
    return np.concatenate([rows, np.full((count - len(rows), *rows.shape[1:]), fill)])[None]


def _detecting(name, inputs, call, expected, takes=ALL):
    """The boxes are the same in every dtype."""

    def typed(function, like, *tensors):
        dtype = str(like.dtype)
        if "float" not in dtype:
            dtype = "float32"
        return call(function, *(t.astype(dtype) if "float" in str(t.dtype) else t for t in tensors))

    case(
        f"vision.{name}",
        [(1,), *inputs],
        typed,
        lambda *_: expected,
        values=("ordinary",),
        takes=takes,
    )


VALID = np.flatnonzero(SCORES > 0.25)
_detecting(
    "get_valid_counts",
    [DETECTIONS],
    lambda f, x: f(x, 0.25),
    (np.array([len(VALID)]), _padded(DETECTIONS[0, VALID]), _padded(VALID)),
)
COUNTED = [DETECTIONS, np.array([10], "int32"), np.arange(12, dtype="int32")[None]]
KEPT = _kept(range(10))
_detecting(
    "non_max_suppression",
    COUNTED,
    lambda f, *xs: f(*xs, -1, 0.45, True),
    (_padded(KEPT), np.array([[len(KEPT)]])),
)
BY_CLASS = sorted(_kept(range(0, 10, 2)) + _kept(range(1, 10, 2)), key=lambda i: -SCORES[i])
_detecting(
    "non_max_suppression by class",
    COUNTED,
    lambda f, *xs: f(*xs, -1, 0.45, return_indices=False, invalid_to_bottom=True),
    _padded(DETECTIONS[0, BY_CLASS]),
)
BEST = [(0, 0, i) for i in _kept(VALID, 11)]
_detecting(
    "all_class_non_max_suppression",
    [BOXES[None], SCORES[None, None]],
    lambda f, *xs: f(*xs, 11, 0.45, 0.25),
    (_padded(BEST, 0, 11)[0], np.array([len(BEST)])),
    takes=("float16", "bfloat16", "float32"),
)
