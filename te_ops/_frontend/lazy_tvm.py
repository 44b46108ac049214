"""TVM's `te`, `tirx` and `topi`, imported on first use so that cached kernels run without them."""

from typing import TYPE_CHECKING

from te_ops._libraries import LazyModule

__all__ = ["te", "tirx", "topi"]

if TYPE_CHECKING:
    from tvm import te, tirx, topi
else:
    te = LazyModule("tvm.te")
    tirx = LazyModule("tvm.tirx")
    topi = LazyModule("tvm.topi")
