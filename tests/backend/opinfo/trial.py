"""Compiles one sample of an entry, and judges it on several sets of data."""

import warnings

import torch

from te_ops.torch._backend.entry import compile_graph
from te_ops.torch._backend.regions.fusion import watching
from tests.backend.opinfo import samples
from tests.backend.opinfo.comparison import Reference
from tests.backend.opinfo.observation import Observation, apply, fake_strides, observe, strides_of

_FALLBACK = "a region runs in PyTorch"


def run(name, dtype, position, seed=0, dynamic=False):
    """A record of what happened, or None if the entry has no such sample."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        is_blank = "empty" in name or "resize" in name  # PyTorch 2.11's entries do not say.
        has_values = not getattr(samples.ENTRIES[name], "has_nondeterministic_output", is_blank)
        calls = samples.draw(name, dtype, position, seed)
        references = (Reference(call, has_values=has_values) for call in calls)
        # Not every sample suits the in-place variant, or another layout.
        if not (reference := next((r for r in references if not r.eager.error), None)):
            return {"invalid": True} if calls else None
        record = judge(name, reference, dynamic)
        if position == 0 and dtype == "float32":
            for call in samples.errors(name):
                if not observe(call, _Compiled(compile_graph, dynamic).function).error:
                    record["faults"].append(f"no error for {call}")
        return record


def judge(name, reference, dynamic=False):
    call, ours = reference.call, _Compiled(compile_graph, dynamic)
    with watching() as graphs:
        trials = [("", reference, ours.observe(call))]
    regions = sum(len(graph.regions) for graph in graphs)
    left, others = sorted({entry for graph in graphs for entry in graph.left}), {}
    if regions and not trials[0][2].error:
        # How far a NaN spreads in PyTorch's convolutions depends on their operands' layout.
        if not any("convolution" in op for op, _ in left):
            others["with extreme values, "] = samples.with_extremes(name, call)
        if name in samples.INDEXED:
            others |= {f"with index {i}, ": samples.with_index(call, i) for i in (-1, -999, 999)}
    for label, other in others.items():
        due = Reference(other, has_values=reference.has_values)
        trials.append((label, due, ours.observe(other)))

    faults, pytorchs, traced = [], [], None
    for label, due, actual in trials:
        if wrong := due.differences(actual):
            traced = traced or _Compiled("aot_eager", dynamic)
            theirs = traced.observe(due.call)
            # It is PyTorch's fault if its own tracing gives the same wrong result.
            unlike = due.differences(actual, theirs)
            # Or if its fake tensors, which a kernel's outputs follow, predict the wrong strides.
            for part, predicted in fake_strides(due.call).items():
                if predicted == strides_of(actual.values.get(part)):
                    unlike.pop(f"strides of {part}", None)
            for part, why in wrong.items():
                is_ours = unlike.keys() & {part, "error", "results"}
                (faults if is_ours else pytorchs).append(f"{label}{part}: {why}")
    seen = reference.eager.values.values()
    return {
        "call": str(call),
        "faults": faults,
        "pytorch's faults": pytorchs,
        "regions": regions,
        "left": left,
        "is_traced": ours.is_whole,
        "is_empty": any(isinstance(x, torch.Tensor) and not x.numel() for x in seen),
        "has_values": reference.has_values,
    }


class _Compiled:
    """One graph, or several with breaks between them where Dynamo cannot make one."""

    def __init__(self, backend, dynamic):
        self._options, self.is_whole = {"backend": backend, "dynamic": dynamic}, True
        torch.compiler.reset()
        self.function = torch.compile(apply, fullgraph=True, **self._options)

    def observe(self, call):
        with warnings.catch_warnings(record=True) as heard:
            warnings.filterwarnings("always", _FALLBACK)
            found = observe(call, self.function)
        if self.is_whole and _is_dynamos(found.error):
            torch.compiler.reset()
            self.function, self.is_whole = torch.compile(apply, **self._options), False
            return self.observe(call)
        fallbacks = [w.message for w in heard if _FALLBACK in str(w.message)]
        return Observation({}, fallbacks[0]) if fallbacks else found


def _is_dynamos(error):
    errors = torch._dynamo.exc
    is_backends = isinstance(error, errors.BackendCompilerFailed)
    return isinstance(error, errors.TorchDynamoException) and not is_backends
