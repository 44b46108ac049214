"""Functions that move, pick, scatter or sort elements."""

import numpy as np
from tvm import tirx, topi

from tests.frontend.topi_repairs.cases import ALL, NUMBERS, case, in_torch

CUBE, GRID, IMAGE = (3, 4, 5), (5, 13), (2, 8, 4, 6)


def ints(*values, dtype="int32"):
    return np.array(values, dtype)


def listed(function, *tensors):
    return function(tensors)


case("expand_dims", [GRID], (1, 2), lambda x: x[:, None, None])
case(
    "expand_like", [(4,), CUBE], ([0, 2],), lambda x, like: np.broadcast_to(x[:, None], like.shape)
)
case("transpose", [CUBE], ((2, 0, 1),), lambda x: x.transpose(2, 0, 1))
case("flip", [CUBE], (-2,), lambda x: x[:, ::-1])
case("reshape", [CUBE], ((6, 10),), lambda x: x.reshape(6, 10))
case("squeeze", [(3, 1, 5)], (), np.squeeze)
case("broadcast_to", [(4, 1)], (CUBE,), lambda x: np.broadcast_to(x, CUBE))
case("concatenate", [GRID, (2, 13)], listed, lambda *xs: np.concatenate(xs))
case("stack", [GRID, GRID], listed, lambda *xs: np.stack(xs))
case("split", [GRID], ([2, 7], 1), lambda x: np.split(x, [2, 7], 1))
case("repeat", [GRID], (2, 0), lambda x: x.repeat(2, 0))
case("tile", [GRID], ((2, 1, 2),), lambda x: np.tile(x, (2, 1, 2)))
case("dyn_tile", [GRID], ((10, 13), 2), lambda x: np.tile(x, (2, 1)))
case("meshgrid", [(3,), (4,)], lambda f, *xs: f(xs, "xy"), np.meshgrid)
case("strided_slice", [GRID], ([1, -2], [99, 0], [2, -3]), lambda x: x[1::2, -2:0:-3])
case(
    "dynamic_strided_slice",
    [GRID, *ints([1, 2], [5, 11], [2, 3], dtype="int64")],
    ((2, 3),),
    lambda x, *_: x[1:5:2, 2:11:3],
)
case(
    "layout_transform",
    [IMAGE],
    ("NCHW", "NCHW4c"),
    lambda x: x.reshape(2, 2, 4, 4, 6).transpose(0, 1, 3, 4, 2),
)
case("shape", [CUBE], (), lambda x: np.array(x.shape))
case("tensor_size", [CUBE], (), lambda x: np.array(x.size))
case(
    "sliding_window",
    [GRID],
    (1, [3], [2]),
    lambda x: np.lib.stride_tricks.sliding_window_view(x, 3, 1)[:, ::2],
)
case("trilu", [GRID], (1, True), lambda x: np.triu(x, 1))
case("trilu lower", [GRID], (tirx.const(-1), False), lambda x: np.tril(x, -1))
case("matrix_set_diag", [(4, 4), (4,)], (), lambda x, d: np.where(np.eye(4, dtype=bool), d, x))
case(
    "sequence_mask",
    [(4, 3), ints(0, 2, 4)],
    (1,),
    lambda x, n: np.where(np.arange(4)[:, None] < n, x, 1),
)
case(
    "reverse_sequence",
    [(3, 4), ints(1, 2, 4)],
    (),
    lambda x, ns: np.array([[*row[:n][::-1], *row[n:]] for row, n in zip(x, ns, strict=True)]),
)
case("nn.flatten", [CUBE], (), lambda x: x.reshape(3, 20))
case("nn.dilate", [(4,)], ([3], 1), lambda x: np.where(np.arange(10) % 3, 1, x.repeat(3)[:10]))
for name, mode in [
    ("pad", "constant"),
    ("mirror_pad", "symmetric"),
    ("reflect_pad", "reflect"),
    ("replicate_pad", "edge"),
    ("circular_pad", "wrap"),
]:
    case(
        f"nn.{name}",
        [GRID],
        ([1, 3], [2, 0]),
        lambda x, mode=mode: np.pad(x, [(1, 2), (3, 0)], mode),
    )
case(
    "nn.depth_to_space",
    [IMAGE],
    (2, "NCHW", "CRD"),
    lambda x: x.reshape(2, 2, 2, 2, 4, 6).transpose(0, 1, 4, 2, 5, 3).reshape(2, 2, 8, 12),
)
case(
    "nn.space_to_depth",
    [IMAGE],
    (2,),
    lambda x: x.reshape(2, 8, 2, 2, 3, 2).transpose(0, 3, 5, 1, 2, 4).reshape(2, 32, 2, 3),
)
case(
    "nn.space_to_batch_nd",
    [(2, 5, 3)],
    ([2], [1], [0]),
    lambda x: (
        np.pad(x, [(0, 0), (1, 0), (0, 0)])
        .reshape(2, 3, 2, 3)
        .transpose(2, 0, 1, 3)
        .reshape(4, 3, 3)
    ),
)
case(
    "nn.batch_to_space_nd",
    [(4, 3, 3)],
    ([2], [1], [0]),
    lambda x: x.reshape(2, 2, 3, 3).transpose(1, 2, 0, 3).reshape(2, 6, 3)[:, 1:],
)
case(
    "nn.unpack_NCHWc_to_nchw",
    [(1, 2, 3, 3, 4)],
    lambda f, x: f(x, str(x.dtype)),
    lambda x: x.transpose(0, 1, 4, 2, 3).reshape(1, 8, 3, 3),
)
for rank in (1, 5):
    case(
        f"nn.fifo_buffer of rank {rank}",
        [(2,) * rank, (5, *[2] * (rank - 1))],
        (0,),
        lambda x, old: np.concatenate([old[2:], x]),
    )

# Gathers

case("take", [GRID, ints(0, 12, 3)], (1,), lambda x, i: x[:, i])
case("take from all", [GRID, ints(0, 64, -2)], (), np.take)
for mode in ("clip", "wrap"):
    case(
        f"take {mode}",
        [GRID, ints(-20, 40, 3)],
        (1, 0, mode),
        lambda x, i, mode=mode: x.take(i, 1, mode=mode),
    )
case(
    "gather",
    [GRID, ints([0, 12], [3, 3])],
    lambda f, x, i: f(x, 1, i),
    lambda x, i: np.take_along_axis(x[:2], i, 1),
)
case("gather_nd", [CUBE, ints([0, 2], [3, 1])], (), lambda x, i: x[i[0], i[1]])
for name in ("adv_index", "index_tensor"):
    case(
        name, [CUBE, ints([0], [2]), ints(3, 1)], lambda f, x, *i: f(x, i), lambda x, i, j: x[i, j]
    )
case(
    "one_hot",
    [(1,), ints(0, 3, 1)],
    lambda f, x, i: f(i, 1, 0, 4, -1, str(x.dtype)),
    lambda _, i: np.eye(4)[i],
)
case(
    "unravel_index",
    [ints(0, 7, 59), ints(*CUBE)],
    (),
    lambda i, shape: np.array(np.unravel_index(i, shape)),
)
case(
    "sparse_to_dense",
    [(2,), ints(3, 1)],
    lambda f, x, i: f(i, [5], x, tirx.const(0, str(x.dtype))),
    lambda x, i: _put(np.zeros(5, x.dtype), i, x),
)
case(
    "sparse_reshape",
    [ints([0, 1], [2, 3], dtype="int64"), *ints([3, 4], [-1, 6], dtype="int64")],
    ((2, 2), (2,)),
    None,
    takes=(),
)

# Scatters


def _put(x, where, values, ufunc=None):
    x = x.copy()
    if ufunc:
        ufunc.at(x, where, values)
    else:
        x[where] = values
    return x


for limits in [(1, 12, 4), (0, 3, 1), (10, 13, 1), (-5, 99, 2)]:
    case(
        f"slice_scatter {limits}",
        [GRID, (5, 3)],
        (*limits, 1),
        lambda x, new, limits=limits: _put(x, np.s_[:, slice(*limits)], new),
    )
case(
    "slice_scatter by torch",
    [GRID, (5, 3)],
    (1, 12, 4, 1),
    in_torch(lambda x, new: x.slice_scatter(new, 1, 1, 12, 4)),
    "element",
    gradient=True,
)
case(
    "strided_set",
    [GRID, (2, 3), ints(1, -2), ints(99, 3), ints(2, -3)],
    (),
    lambda x, new, *_: _put(x, np.s_[1::2, -2:3:-3], new),
)
case(
    "strided_set of rows",
    [GRID, (2, 13), ints(1), ints(3)],
    (),
    lambda x, new, *_: _put(x, np.s_[1:3], new),
)

# Fewer indices than data and than updates, with repeats and negative ones.
PLACES = ints([[2, -1], [0, 0]], [[2, 1], [-3, 0]], dtype="int8")
CELLS = (PLACES, *np.indices(PLACES.shape)[1:])
ROWS = ints([0, -1, 0], [-4, 1, 0], dtype="int64")
SUMS = {"error": "largest", "wraps": True, "takes": ALL}
for how, ufunc in [
    ("update", None),
    ("add", np.add),
    ("mul", np.multiply),
    ("min", np.minimum),
    ("max", np.maximum),
]:
    options = SUMS if how in ("add", "mul") else {}
    case(
        f"scatter_elements {how}",
        [CUBE, PLACES, (2, 3, 3)],
        (0, how),
        lambda x, _, new, ufunc=ufunc: _put(x, CELLS, new[:, :2, :2], ufunc),
        **options,
    )
    case(
        f"scatter_nd {how}",
        [CUBE, ROWS, (3, 5)],
        (how,),
        lambda x, i, new, ufunc=ufunc: _put(x, tuple(i), new, ufunc),
        **options,
    )


def _mean(x, _, new):
    total, count = _put(x, CELLS, new, np.add), _put(np.ones_like(x), CELLS, 1, np.add)
    return total / count


case(
    "scatter_elements mean",
    [CUBE, PLACES, PLACES.shape],
    (0, "mean"),
    _mean,
    "largest",
    integers=np.floor,
    takes=NUMBERS,
)
case(
    "index_put",
    [(3, 4), *ROWS, (3,)],
    lambda f, x, i, j, new: f(x, (i, j), new),
    lambda x, i, j, new: _put(x, (i, j), new),
)
case(
    "index_put broadcast",
    [(3, 4), ROWS[0][:, None], ROWS[1], (1,)],
    lambda f, x, i, j, new: f(x, (i, j), new, True),
    lambda x, i, j, new: _put(x, (i, j), new, np.add),
    **SUMS,
)

# Sorting. A tie keeps its order, and NaN is the largest.


def _order(x, axis, ascending):
    if ascending:
        return np.argsort(x, axis, stable=True)
    return np.flip(x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, stable=True), axis)


def _top(x, ascending):
    order = _order(x, 1, ascending)[:, :4]
    return np.take_along_axis(x, order, 1), order


for up in (True, False):
    way = "up" if up else "down"
    case(f"sort {way}", [GRID], (0, up), lambda x, up=up: np.sort(x, 0)[:: 1 if up else -1])
    case(f"argsort {way}", [GRID], (None, -1, up, "int32"), lambda x, up=up: _order(x, 1, up))
    case(f"topk {way}", [GRID], (4, -1, "both", up), lambda x, up=up: _top(x, up))
case(
    "argsort of some",
    [(2, 9), ints(4, 9)],
    (1, False),
    lambda x, ns: np.array(
        [[*_order(row[:n], 0, False), *range(n, 9)] for row, n in zip(x, ns, strict=True)]
    ),
)


def _search(side):
    def call(function, x, values):
        return function(topi.sort(x), values, side == "right")

    case(
        f"searchsorted {side}",
        [(13,), GRID],
        call,
        lambda x, values: np.searchsorted(np.sort(x), values, side),
    )


_search("left")
_search("right")
for name in ("sort", "argsort", "topk", "cumsum", "cumprod"):
    case(f"gpu.{name}", [GRID], (), None, takes=())
case("gpu.searchsorted", [GRID, GRID], (), None, takes=())
case("gpu.scatter_elements", [CUBE, PLACES, PLACES.shape], (), None, takes=())
case("gpu.scatter_nd", [CUBE, ROWS, (3, 5)], ("add",), None, takes=())
