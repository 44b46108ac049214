"""Lowers TE stages one by one. A tensor is inlined into its readers unless it must be stored."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from te_ops._errors import BadValue, Unsupported
from te_ops._frontend import markers
from te_ops._frontend.extents import are_open, fix_within
from te_ops._frontend.scans import Recurrence
from te_ops._frontend.scatter import is_scatter, positions_of, term_of
from te_ops._ir import expr, reducer
from te_ops._ir.axes import memory_order, normalise
from te_ops._ir.expr import FALSE, TRUE, Buffer, Node
from te_ops._ir.index import Axis, Index, make_axes
from te_ops._ir.nest import Nest, Opaque, ScatterRows, SelectLargest, Stage, Write
from te_ops._ir.remarks import decline
from te_ops._ir.scan import Scan, prefix
from te_ops._lower import gathers, inline_limits, opaque, scatters
from te_ops._lower.combiners import read_combiner, widen
from te_ops._lower.reader import Reader, Unreadable, refuse_small_floats
from te_ops._lower.tensors import Storage, Tensor, key_of, nonempty_or_zero, spec_of
from te_ops._symbolic.size import are_constant, fix, hint

# A reduction of so few terms is written out, and so inlined, if its result is full-size.
_UNROLL_LIMIT = 9


class Inliner:
    def __init__(self, output_storages: dict[tuple[Any, int], Storage], largest: int) -> None:
        self.tensors: dict[tuple[Any, int], Tensor] = {}
        self.stages: list[Stage] = []
        self.faults: dict[Buffer, str] = {}
        self._output_storages = output_storages
        self._largest = largest
        self._reductions: dict[tuple[Any, ...], tuple[Buffer, ...]] = {}

    def read(self, op: Any) -> None:
        if isinstance(op, te.PlaceholderOp):
            if (op, 0) not in self.tensors:
                raise BadValue(f"it uses the placeholder {op.name!r}, which is not an argument")
        elif isinstance(op, te.ComputeOp):
            try:
                self._read_compute(op)
            except Unreadable as reason:
                self._read_extern(op, f"{op.name}: {reason}")
            if op.tag == markers.STORED and not self.tensors[op, 0].storage:
                self._keep(op)
        elif op.tag == markers.SCAN:
            self._read_scan(op)
        else:
            self._read_extern(op, f"{op.name} is a te.extern stage")

    def store(self, tensor: Tensor, storage: Storage) -> None:
        if tensor.storage is not storage:
            write = Write((storage.buffer,), storage.offset, (tensor.element,))
            self.stages.append(Nest(make_axes(tensor.shape), (write,)))

    def share(self, source: Any, passes: int) -> None:
        """Store a tensor with several readers, if that is better than repeating its work."""
        tensor = self.tensors[key_of(source)]
        size = hint(math.prod(tensor.shape))
        if not tensor.storage and (
            why := inline_limits.why_not_recomputed(tensor.element, size, self._largest, passes)
        ):
            self._materialise(source, why)

    def cut(self, source: Any) -> None:
        """Store a tensor, if it ends a long chain."""
        tensor = self.tensors[key_of(source)]
        if not tensor.storage and (why := inline_limits.why_not_across_cut(tensor.element)):
            self._materialise(source, why)

    def _keep(self, copy: Any) -> None:
        """Store a copy that asks for it. Unless it is an output, storing its original will do."""
        (source,), kept = copy.input_tensors, copy.output(0)
        original = self.tensors[key_of(source)]
        if key_of(kept) not in self._output_storages:
            self.tensors[key_of(kept)], kept = original, source
            if original.storage or original.element.op == "load":
                return
        self._materialise(kept, "it asks to be")

    def _fetch(self, source: Any, indices: Sequence[Index | Node], mask: Node) -> Node:
        tensor = self.tensors[key_of(source)]
        if tensor.storage:
            return tensor.storage.load(indices, mask)
        if not (why := inline_limits.why_not_extended(tensor.element)):
            axes = make_axes(tensor.shape)
            if mask is TRUE and list(indices) == [Index.of(axis) for axis in axes]:
                return tensor.element
            key = (*indices, mask)
            if key in tensor.copies:
                return tensor.copies[key]
            mapping = {a: i for a, i in zip(axes, indices, strict=True) if isinstance(i, Index)}
            if len(mapping) < len(axes):
                picks = math.prod(a.extent for a in frozenset().union(*(i.axes for i in indices)))
                counts = hint(math.prod(tensor.shape)), hint(picks)
                if not (why := inline_limits.why_not_gathered(tensor.element, *counts)):
                    places = dict(zip(axes, indices, strict=True))
                    tensor.copies[key] = gathers.pick(tensor.element, places, mask)
                    return tensor.copies[key]
            elif not (why := inline_limits.why_not_copied(tensor.element)):
                (tensor.copies[key],) = expr.reindex([tensor.element], mapping, mask)
                return tensor.copies[key]
        return self._materialise(source, why).load(indices, mask)

    def _materialise(self, source: Any, why: str) -> Storage:
        tensor = self.tensors[key_of(source)]
        storage = self._storage_for(source, make_axes(tensor.shape), [tensor.element])
        self.store(tensor, storage)
        decline("inlining", self.stages[-1], f"{source.op.name} is stored: {why}")
        tensor.storage = storage
        return storage

    def _storage_for(self, tensor: Any, axes: tuple[Axis, ...], values: Sequence[Node]) -> Storage:
        """An output's own array, or workspace laid out as the data that it is computed from."""
        if key_of(tensor) in self._output_storages:
            return self._output_storages[key_of(tensor)]
        probe = Nest(axes, (Write((Buffer("bool", 1),), Index(), tuple(values)),))
        order = [axis.position for axis in memory_order(probe) if axis.position < tensor.ndim]
        return Storage.of(spec_of(tensor, order))

    def _read_compute(self, op: Any) -> None:
        shape = spec_of(op.output(0)).shape
        reader = Reader(op.name, self._fetch)
        axes = make_axes(shape)
        reader.indices.axes.update(
            (v.var, Index.of(axis)) for v, axis in zip(op.axis, axes, strict=True)
        )
        if 0 in shape:
            elements = [expr.const(0, spec_of(op.output(i)).dtype) for i in range(op.num_outputs)]
        elif isinstance(op.body[0], tirx.Reduce):
            self._read_reduction(op, reader, axes)
            return
        else:
            elements = [reader.value(body) for body in op.body]
            self._check_at_run_time(op, reader, axes)
        for i, element in enumerate(elements):
            self.tensors[op, i] = Tensor(shape, element)

    def _read_reduction(self, op: Any, reader: Reader, kept: tuple[Axis, ...]) -> None:
        body, axes, guard = op.body[0], kept, TRUE
        for variable in body.axis:
            start, extent = map(reader.indices.read, (variable.dom.min, variable.dom.extent))
            if start is None or extent is None:
                raise Unreadable("the range of its reduction is not fixed")
            axes += (Axis(len(axes), nonempty_or_zero(extent.highest())),)
            reader.indices.axes[variable.var] = start + Index.of(axes[-1])
            guard &= expr.nonneg(extent - 1 - Index.of(axes[-1]))
        count = math.prod(axis.extent for axis in axes[len(kept) :])
        if is_scatter(op) and not scatters.has_few_terms(count):
            self._read_scatter(op, reader, kept, axes[len(kept) :])
            return
        guard &= reader.value(body.condition, guard)
        reduced = frozenset(axis for axis in axes[len(kept) :] if axis.extent not in (0, 1))
        empty = any(axis.extent == 0 for axis in axes)

        for how, positions in read_combiner(body.combiner, reader):
            outputs = [op.output(i) for i in positions]
            if empty and how.kind.endswith(("max", "min")):
                raise BadValue(f"stage {op.name!r} takes the {how.kind} of no elements")
            results = list(how.identity)
            if not empty:
                terms = widen([reader.value(body.source[i], guard) for i in positions])
                results = [expr.select(guard, *pair) for pair in zip(terms, results, strict=True)]
            storages: Sequence[Storage | None] = [None] * len(outputs)
            initial = widen([reader.value(body.init[i]) for i in positions if len(body.init)])
            if [value.attr for value in initial] == [value.attr for value in how.identity]:
                initial = ()
            if not empty and self._is_small_window(kept, reduced):
                results = _unroll(how, results, sorted(reduced))
            elif not empty and (lone := self._lone_term(how, results[0], reduced)):
                results = [lone]
            elif reduced and not empty:
                storages = self._reduce(outputs, how, results, axes, reduced, final=not initial)
                results = [Tensor.stored_in(storage).element for storage in storages]
            if initial:
                results, storages = how.combine(initial, widen(results)), [None] * len(outputs)
            for tensor, result, storage in zip(outputs, results, storages, strict=True):
                spec = spec_of(tensor)
                self.tensors[key_of(tensor)] = Tensor(
                    spec.shape, expr.cast(result, spec.dtype), storage
                )
        if not empty:
            self._check_at_run_time(op, reader, axes)

    def _read_scatter(
        self, op: Any, reader: Reader, kept: tuple[Axis, ...], terms: tuple[Axis, ...]
    ) -> None:
        tensor, body = op.output(0), op.body[0]
        ((how, _),) = read_combiner(body.combiner, reader)
        positions = {kept[axis]: reader.value(at) for axis, at in positions_of(op).items()}
        (value,) = widen([reader.value(term_of(op))])
        self._check_at_run_time(op, reader, kept + terms)
        stages, buffer, order = scatters.lower(
            kept, terms, positions, value, how, str(tensor.dtype)
        )
        self.stages += stages
        self.tensors[key_of(tensor)] = Tensor.stored_in(Storage(buffer, spec_of(tensor, order)))

    def _lone_term(self, how: reducer.Reducer, term: Node, reduced: frozenset[Axis]) -> Node | None:
        """All that there is to a sum whose terms are 0 but at an index that is looked up."""
        if how.kind != "add" or len(reduced) != 1:
            return None
        (axis,) = reduced
        if not (position := gathers.lone_position(term, axis)):
            return None
        # Sums at an argmax keep their loops, on which users' tuning records depend.
        found = {buffer for buffers in self._reductions.values() for buffer in buffers}
        if any(node.op == "load" and node.attr in found for node in expr.walk([position])):
            return None
        return gathers.term_at(term, axis, position)

    def _is_small_window(self, kept: tuple[Axis, ...], reduced: frozenset[Axis]) -> bool:
        size, terms = (math.prod(axis.extent for axis in axes) for axes in (kept, reduced))
        return are_constant(terms) and terms <= _UNROLL_LIMIT and 2 * hint(size) > self._largest

    def _reduce(
        self,
        outputs: Sequence[Any],
        how: reducer.Reducer,
        terms: Sequence[Node],
        axes: tuple[Axis, ...],
        reduced: frozenset[Axis],
        *,
        final: bool,
    ) -> list[Storage]:
        # The members of a tuple share one offset, and an initial value is added afterwards.
        if len(outputs) > 1 or not final:
            storages = [Storage.of(spec_of(tensor)) for tensor in outputs]
        else:
            storages = [self._storage_for(outputs[0], axes, terms)]
        write = Write(
            tuple(storage.buffer for storage in storages), storages[0].offset, tuple(terms), how
        )
        nest = normalise(Nest(axes, (write,), reduced))
        # A gradient often asks for the same sum twice, with and without keepdims.
        (write,) = nest.writes
        key = (
            nest.axes,
            nest.reduced,
            write.offset,
            write.values,
            how,
            *(h.spec.dtype for h in storages),
        )
        if key in self._reductions:
            return [
                Storage(buffer, storage.spec)
                for buffer, storage in zip(self._reductions[key], storages, strict=True)
            ]
        self._reductions[key] = write.buffers
        self.stages.append(nest)
        return storages

    def _read_scan(self, op: Any) -> None:
        spec, (kind, along, reverse) = spec_of(op.output(0)), Recurrence.of(op)
        axes = make_axes(spec.shape)
        terms = [self._fetch(x, list(map(Index.of, axes)), TRUE) for x in op.input_tensors]
        if spec.shape[along] == 1:
            self.tensors[op, 0] = Tensor(spec.shape, terms[-1])
            return
        storage = self._storage_for(op.output(0), axes, terms)
        # In float64, the error of a prefix does not grow with its length.
        running = "float64" if spec.dtype == "float32" else spec.dtype
        value = expr.cast(prefix(kind, [expr.cast(term, running) for term in terms]), spec.dtype)
        nest = Nest(axes, (Write((storage.buffer,), storage.offset, (value,)),))
        self.stages.append(Scan.of(nest, axes[along], reverse=reverse))
        self.tensors[op, 0] = Tensor.stored_in(storage)

    def _check_at_run_time(self, op: Any, reader: Reader, axes: tuple[Axis, ...]) -> None:
        if reader.fault is FALSE:
            return
        flag = Buffer("bool", 1)
        axes = tuple(axis for axis in axes if axis in reader.fault.axes)
        how = reducer.named("max", "bool") if axes else None
        self.stages.append(
            Nest(axes, (Write((flag,), Index(), (reader.fault,), how),), frozenset(axes))
        )
        self.faults[flag] = op.name

    def _read_extern(self, op: Any, reason: str) -> None:
        refuse_small_floats(op)
        sources = list(op.input_tensors)
        inputs = tuple(self._in_c_order(source) for source in sources)
        results = [op.output(i) for i in range(op.num_outputs)]
        storages = [
            self._c_order_storage(tensor, self._output_storages.get(key_of(tensor)))
            for tensor in results
        ]
        outputs = tuple(storage.buffer for storage in storages)
        if op.tag in (markers.SELECT_LARGEST, markers.SCATTER_ROWS):
            widths = (spec_of(tensor).shape[-1] for tensor in (sources[0], results[0]))
            given, made = (
                fix(n, "top-k and its gradient need rows of a fixed length") for n in widths
            )
            if op.tag == markers.SELECT_LARGEST:
                by_rank = bool(op.attrs["by_rank"])
                self.stages.append(SelectLargest(inputs, outputs, given, made, by_rank))
            else:
                self.stages.append(ScatterRows(inputs, outputs, made, given))
                self._check_positions(op, inputs[1], made)
        elif any(buffer.dtype == "bfloat16" for buffer in inputs + outputs):
            raise Unsupported(f"{reason}, and TVM gets those wrong in bfloat16; cast to float32")
        else:
            for buffer in inputs + outputs:
                fix(buffer.size, f"{reason}, so it is left to TVM")
            if are_open():
                fix_within(op.body, f"{reason}, so it is left to TVM")
            self.stages.append(Opaque(inputs, outputs, opaque.prim_func(op), reason))
            decline("lowering", self.stages[-1], f"{reason}, so it is left to TVM")
        for tensor, storage in zip(results, storages, strict=True):
            self.tensors[key_of(tensor)] = Tensor.stored_in(storage)

    def _check_positions(self, op: Any, positions: Buffer, width: int) -> None:
        if positions.size:
            reader, axis = Reader(op.name, self._fetch), Axis(0, positions.size)
            position = expr.cast(expr.load(positions, Index.of(axis)), "int64")
            reader.fault = (position < 0) | (position >= width)
            self._check_at_run_time(op, reader, (axis,))

    def _in_c_order(self, source: Any) -> Buffer:
        tensor = self.tensors[key_of(source)]
        storage = self._c_order_storage(source, tensor.storage)
        if tensor.storage is not storage:
            self.store(tensor, storage)
            why = "an extern reads it, and needs a whole array in C order"
            decline("inlining", self.stages[-1], f"{source.op.name} is stored: {why}")
        return storage.buffer

    @staticmethod
    def _c_order_storage(tensor: Any, preferred: Storage | None) -> Storage:
        fresh = Storage.of(spec_of(tensor))
        return preferred if preferred and preferred.offset == fresh.offset else fresh


def _unroll(how: reducer.Reducer, terms: list[Node], axes: Sequence[Axis]) -> list[Node]:
    points = itertools.product(*(range(axis.extent) for axis in axes))
    places = ({a: Index((), i) for a, i in zip(axes, point, strict=True)} for point in points)
    return functools.reduce(how.combine, (expr.reindex(terms, place) for place in places))
