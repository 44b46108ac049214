"""NumPy views of arrays in the CPU's memory."""

import sys
from typing import Any

import numpy as np

from te_ops import _libraries
from te_ops._dtypes import FROM_ML_DTYPES
from te_ops._errors import BadType
from te_ops._runtime.arrays import check_torch, checked_dtype, is_array, is_torch, view_of_memory


def view(name: str, value: Any) -> np.ndarray:
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise BadType(f"`{name}` is a masked array, whose mask would be lost; use `.filled()`")
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if is_torch(value):
        return _view_of_torch(name, value)
    if not is_array(value):
        raise BadType(
            f"`{name}` must be a NumPy, PyTorch or other DLPack array, got {type(value).__name__}"
        )
    try:
        return _view_of_dlpack(value)
    except Exception as error:
        raise BadType(f"`{name}` could not be read through DLPack: {error}") from error


def _view_of_torch(name: str, tensor: Any) -> np.ndarray:
    check_torch(name, tensor)
    # Tensor.numpy() refuses bfloat16, and would stop the tensor from ever being resized.
    data, dtype = tensor.data_ptr() if tensor.numel() else 0, checked_dtype(name, tensor.dtype)
    return view_of_memory(tensor, data, tuple(tensor.shape), tensor.stride(), dtype)


def _view_of_dlpack(value: Any) -> np.ndarray:
    if (dtype := str(getattr(value, "dtype", ""))) not in FROM_ML_DTYPES:
        return np.from_dlpack(value)
    tensor = _libraries.import_ffi().from_dlpack(value)  # NumPy cannot import these
    result = view_of_memory(tensor, tensor.data_ptr(), tensor.shape, tensor.strides, dtype)
    result.flags.writeable = False  # tvm_ffi does not say whether it is
    return result
