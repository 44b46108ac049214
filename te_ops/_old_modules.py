"""Keeps the names of modules that have moved importable, since users' pickles hold them.

When a module whose classes or functions can be pickled moves, add its old name here.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVES = {
    "_gradient": "_jit.gradient",
    "_kernel": "_jit.kernel",
    "_op": "_jit.op",
    "runtime": "_runtime",
    "runtime.executable": "_runtime.results",
    "tuning": "_tuning",
    "tuning._report": "_tuning.report",
    "tuning._tune": "_tuning.tune",
    "ops._abs_max": "ops._quantize.abs_max",
    "ops._affine": "ops._quantize.affine",
    "ops._batch_norm": "ops._norm.batch_norm",
    "ops._batch_norm_pieces": "ops._norm.pieces",
    "ops._batch_norm_stages": "ops._norm.gradient_stages",
    "ops._diagonal": "ops._basic.diagonal",
    "ops._extrema": "ops._basic.extrema",
    "ops._fold_corrections": "ops._fold.corrections",
    "ops._fold_statistics": "ops._fold.statistics",
    "ops._min_max": "ops._quantize.min_max",
    "ops._min_max_vars": "ops._quantize.min_max_vars",
    "ops._momentum": "ops._basic.momentum",
    "ops._observer": "ops._quantize.observer",
    "ops._reduction_layer": "ops._basic.reduction_layer",
    "ops._relu": "ops._basic.relu",
    "ops._resnet_forward": "ops._resnet.forward",
    "ops._resnet_gradient_sums": "ops._resnet.gradient_sums",
    "ops._resnet_input_gradients": "ops._resnet.input_gradients",
    "ops._resnet_statistics": "ops._resnet.statistics",
    "ops._top_k": "ops._basic.top_k",
    "ops._utilities": "ops._basic.utilities",
    "torch._abs_max": "torch._modules.abs_max",
    "torch._batch_norm": "torch._norm.batch_norm",
    "torch._fake_quantize": "torch._quantization.fake_quantize",
    "torch._folded_conv": "torch._modules.folded_conv",
    "torch._learnable_quantize": "torch._quantization.learnable",
    "torch._min_max": "torch._modules.min_max",
    "torch._momentum": "torch._modules.momentum",
    "torch._qat": "torch._quantization.replacements",
    "torch._qat_layers": "torch._quantization.layers",
    "torch._replacement": "torch._core.replacement",
    "torch._sync_batch_norm": "torch._norm.sync_batch_norm",
    "torch._wrap": "torch._bridge.wrapped",
}
NEW_NAMES = {f"te_ops.{old}": f"te_ops.{new}" for old, new in _MOVES.items()}


class _Importer:
    """Makes an empty module under the old name, which passes lookups on to the new one."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name in NEW_NAMES else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, old: ModuleType) -> None:
        def look_up(name: str) -> Any:
            if name.startswith("__"):  # Tools probe every module for `__file__` and the like.
                raise AttributeError(name)
            return getattr(importlib.import_module(NEW_NAMES[old.__name__]), name)

        vars(old)["__getattr__"] = look_up


def install() -> None:
    sys.meta_path.append(_Importer())
