"""Chooses the `Split` for a call, as `_jit.dynamic` does the kernel for a direct one."""

import logging
from collections.abc import Hashable, Sequence
from typing import Any

from te_ops._errors import Error, naming
from te_ops._jit import memory_cache, patterns
from te_ops._jit.op import Op
from te_ops._runtime import records
from te_ops._runtime.domain import Extents
from te_ops._runtime.lock import LOCK
from te_ops._spec import Specs
from te_ops.torch._bridge import partition, sym_ints
from te_ops.torch._bridge.partition import Split
from te_ops.torch._core import tensor_checks

_LOG = logging.getLogger("te_ops.cache")

_MAX_SPLITS = 4096


class _SplitCache:
    """Those in memory. Registering a rule drops them, as it does kernels."""

    def __init__(self) -> None:
        self.forget()
        memory_cache.dependants.add(self)

    def forget(self) -> None:
        #: By a pattern, fixed specs, or a family of eager calls. The oldest that fits is chosen, so
        #: that a call which activation checkpointing repeats saves the same tensors again.
        self.lists: dict[Hashable, tuple[Split, ...]] = {}
        self.histories: dict[Hashable, patterns.History] = {}
        self._count = 0

    def fitting(self, key: Hashable, specs: Specs) -> list[Split]:
        inside = (one for one in self.lists.get(key, ()) if one.domain.extents(specs) is not None)
        return [one for one in inside if one.guards.hold()]

    def add(self, key: Hashable, new: Split) -> None:
        if self._count >= _MAX_SPLITS:
            self.forget()
        self._count += 1
        self.lists[key] = *(one for one in self.lists.get(key, ()) if one.guards.hold()), new


_cache = _SplitCache()


def find(
    op: Op, inputs: Sequence[Any], wanted: tuple[int, ...]
) -> tuple[Split, Specs, sym_ints.Bindings]:
    """The split, the inputs' specs, and the extents, which for fake tensors may be SymInts."""
    with naming(op._definition.name), LOCK:
        specs, choose = tensor_checks.specs_of(op, inputs), op._definition.dynamic
        if not tensor_checks.are_fake(inputs):
            split = _for_eager_call(op, specs, wanted)
            return split, specs, split.domain.extents(specs) or {}
        # A graph has no history: PyTorch says which of its axes vary.
        if callable(choose):
            pattern, extents = choose(specs)
        else:
            pattern, extents = (
                (specs, {}) if choose is False else sym_ints.pattern_of(specs, inputs)
            )
        split = _for_pattern(op, specs, wanted, pattern, extents)
        return split, specs, sym_ints.bind(split.domain, inputs)


def _for_eager_call(op: Op, specs: Specs, wanted: tuple[int, ...]) -> Split:
    choose, call = op._definition.dynamic, (op._definition, op._key, wanted)
    shapes = (spec.shape for spec in specs if spec)
    if choose is False or memory_cache.is_recording() or records.may_be_tuned(shapes):
        return _for_pattern(op, specs, wanted, specs, {})
    family = call, tuple(spec and (spec.dtype, len(spec.shape)) for spec in specs)
    for known in (*_cache.fitting((call, specs), specs), *_cache.fitting(family, specs)):
        if known.suits(specs):
            return known
    history = _cache.histories.get(family, patterns.History()).after(specs)
    pattern, extents = (patterns.every_axis if choose is True else choose or history.pattern)(specs)
    split = _for_pattern(op, specs, wanted, pattern, extents, must_suit=True)
    _cache.add((call, specs) if split.is_fixed else family, split)
    _cache.histories[family] = history  # Only now, so that a call that is refused does not count.
    return split


def _for_pattern(
    op: Op,
    specs: Specs,
    wanted: tuple[int, ...],
    pattern: Specs,
    extents: Extents,
    *,
    must_suit: bool = False,
) -> Split:
    def is_right(split: Split) -> bool:
        return split.domain.extents(specs) is not None and (not must_suit or split.suits(specs))

    key = op._definition, op._key, wanted, pattern
    if known := next(filter(is_right, _cache.fitting(key, specs)), None):
        return known
    try:
        split = partition.split(op, pattern, extents, wanted, is_right)
    except Error as error:
        if not extents:
            raise
        split = _for_pattern(
            op, specs, wanted, specs, {}
        )  # If the fault is the call's, it says so.
        _LOG.info("%s is split for each shape, since %s", op._definition.name, error)
    _cache.add(key, split)
    return split
