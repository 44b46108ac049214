"""What the graphs that a call ran are made of, as `explain` returns it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from te_ops._errors import Error
from te_ops._jit import dynamic
from te_ops._runtime.domain import Extents
from te_ops._spec import byte_size
from te_ops.torch._backend.lowerings import Kind
from te_ops.torch._backend.regions.fusion import FusedGraph
from te_ops.torch._backend.regions.region import Region


@dataclass(frozen=True)
class FusedRegion:
    """A kernel, which the like layers of a model share."""

    #: As torch.profiler and `te_ops.tune` show it.
    name: str
    #: The ops in it, each once, without views and constants.
    ops: tuple[str, ...]
    calls: int
    #: Over memory, in one call.
    passes: int
    #: Of its inputs and outputs, in one call.
    bytes: int
    #: As `Kernel.explain` has it.
    schedule: str


@dataclass(frozen=True)
class LeftOp:
    """An op that runs in PyTorch."""

    op: str
    reason: str
    calls: int


@dataclass(frozen=True, repr=False)
class Explanation:
    #: Those that move most bytes come first.
    regions: tuple[FusedRegion, ...]
    left: tuple[LeftOp, ...]
    #: How many graphs ran, forward and backward. Each graph break adds some.
    graphs: int

    @staticmethod
    def of(graphs: Sequence[FusedGraph]) -> "Explanation":
        left = Counter(entry for graph in graphs for entry in graph.left)
        calls = [call for graph in graphs for call in graph.regions]
        counts = Counter(region.op for region, _ in calls)
        regions = []
        for region, extents in {call[0].op: call for call in calls}.values():
            try:
                regions.append(_describe(region, extents, counts[region.op]))
            except Error as error:
                left[region.program.name, f"its kernel failed: {error}"] = counts[region.op]
        regions.sort(key=lambda region: -region.calls * region.bytes)
        ops = (LeftOp(*entry, count) for entry, count in left.most_common())
        return Explanation(tuple(regions), tuple(ops), len(graphs))

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        calls = sum(region.calls for region in self.regions)
        yield f"Fused: {calls} region(s) in {self.graphs} graph(s), {len(self.regions)} kernel(s)"
        if not self.graphs:
            yield "torch.compile captured no graph. TORCH_LOGS=graph_breaks,recompiles shows why."
        if self.regions:
            yield "calls passes         bytes  kernel: ops"
        for one in self.regions:
            yield f"{one.calls:5} {one.passes:6} {one.bytes:13,}  {one.name}: {', '.join(one.ops)}"
            notes = (line.strip() for line in one.schedule.splitlines())
            yield from (f"{'':30}{note}" for note in notes if note.startswith("slow:"))
        yield f"Left to PyTorch: {sum(op.calls for op in self.left)} op(s)"
        yield from (f"{op.calls:5} {op.op}: {op.reason}" for op in self.left)


def _describe(region: Region, extents: Extents, calls: int) -> FusedRegion:
    executable, _ = dynamic.find(region.request(extents))
    program, schedule = region.program, executable.artifact.explanation
    steps = (i for i in program.instructions if i.kind not in (Kind.VIEW, Kind.CONSTANT))
    return FusedRegion(
        program.name,
        tuple(dict.fromkeys(step.word for step in steps)),
        calls,
        sum(line.startswith("pass ") for line in schedule.splitlines()),
        sum(byte_size(spec) for _, spec in executable.signature.arrays()),
        schedule,
    )
