"""NumPy views of arrays on a GPU, which give their addresses and strides but are never read."""

from typing import Any

import numpy as np

from te_ops._errors import BadValue
from te_ops._runtime import arrays
from te_ops._runtime.cuda.frameworks import framework_of
from te_ops._spec import ITEMSIZE


class Footprint(np.ndarray):
    """A view at device addresses, to reckon layouts and overlaps with. It must never be read."""

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on a GPU>"

    __str__ = __repr__


def footprint(name: str, value: Any) -> Footprint:
    framework, dtype = framework_of(name, value), arrays.checked_dtype(name, value.dtype)
    if arrays.is_torch(value):
        arrays.check_torch(name, value)
    strides = framework.byte_strides(value)
    if any(stride % ITEMSIZE[dtype] for stride in strides):
        raise BadValue(f"`{name}` must have strides of whole elements, got {strides} in bytes")
    steps = [stride // ITEMSIZE[dtype] for stride in strides]
    view = arrays.view_of_memory(None, framework.address(value), value.shape, steps, dtype)
    return view.view(Footprint)
