"""Calls a program eagerly and compiled, and compares all that a caller can see."""

import contextlib
import traceback
import warnings
from collections import Counter
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode

from te_ops.torch._backend.partition import costs
from te_ops.torch._backend.regions import grouping, sharing
from te_ops.torch._backend.regions.fusion import listening
from te_ops.torch._backend.rewrites import in_place
from tests.backend.harness import strides

#: With these at zero, the passes treat small tensors as they do large ones.
_THRESHOLDS = {
    costs: ["_TENSOR", "_OP"],
    grouping: ["_SHARED_BYTES"],
    in_place: ["_LEAST_BYTES", "_LEAST_RATIO"],
    sharing: ["_WORTH_REUSING_BYTES"],
}


def memory_of(x):
    return x.untyped_storage().data_ptr()


class Call:
    """One forward pass. It holds on to its tensors, which no later call may change."""

    def __init__(self, function, inputs, leaves):
        self.inputs, self.leaves, self.cotangents = inputs, leaves, []
        self.outputs = list(function(*inputs))

    def backward(self, **options):
        generator = torch.Generator().manual_seed(len(self.cotangents))
        self.cotangents = []
        # An input that was written to has a new history.
        roots = [y for y in (*self.outputs, *self.inputs) if y.requires_grad]
        for y in roots:
            dy = torch.randint(-2, 3, y.shape[::-1], generator=generator, device="cpu").to(y)
            is_transposed = len(self.cotangents) % 3 == 2
            self.cotangents.append(
                dy.permute([*range(y.ndim)][::-1]) if is_transposed else dy.view(y.shape)
            )
        if roots:  # Autograd may keep a view of one as `.grad`, and add to that the next time.
            torch.autograd.backward(roots, self.cotangents, **options)

    def facts(self):
        tensors = [*self.inputs, *self.outputs]
        memories = [*map(memory_of, tensors)]
        return {
            "outputs": self.outputs,
            "inputs' storages": [x.new_empty(0).set_(x.untyped_storage()) for x in self.inputs],
            "gradients": [_gradient(x) for x in self.leaves],
            "cotangents": self.cotangents,
            "strides": [*map(strides, tensors)],
            "sharing": [*map(memories.index, memories)],
            "requires_grad": [y.requires_grad for y in tensors],
        }


def _gradient(x):
    return x.grad if x.is_leaf and x.grad is not None else torch.zeros_like(x)


def _infer(call):
    with torch.no_grad():
        return [call(), call()]


def _train(call):
    (first := call()).backward()
    (second := call()).backward()
    return [first, second]


def _accumulate(call):
    calls = [call(), call()]
    for each in calls:
        each.backward()
    return calls


def _retain(call):
    (only := call()).backward(retain_graph=True)
    only.backward()
    return [only]


def _overwrite(call):
    """The caller writes to an output before backward, which eager allows unless it saved that."""
    (only := call()).outputs[0].mul_(only.outputs[0].new_full((), 2))
    only.backward()
    return [only]


USES = {
    "infer": _infer,
    "train": _train,
    "accumulate": _accumulate,
    "retain": _retain,
    "overwrite": _overwrite,
}


def observe(program, backend=None, wide=False):
    """The facts of each call, by their names."""
    function, seeds = program.function(wide), iter(range(100))
    if backend:
        torch.compiler.reset()
        mode = program.mode if backend == "te_ops" else None
        function = torch.compile(function, backend=backend, dynamic=program.dynamic, mode=mode)
    calls = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "a region runs in PyTorch")
        for sizes in program.sizes:

            def call(sizes=sizes):
                return Call(function, *program.arguments(sizes, next(seeds), wide))

            calls += USES[program.use](call)
    return {(name, i): x for i, call in enumerate(calls) for name, x in call.facts().items()}


def check(program, cached=False):
    """Raise if the back end is at fault. Returns a tally. `cached` compiles it a second time."""
    try:
        expected, wide = observe(program), observe(program, wide=True)
    except RuntimeError:
        return Counter({"refused by eager": 1})
    inexact = {key for key in expected if not _same(expected[key], wide[key], check_dtype=False)}
    inexact = {key for key in inexact if key[0] not in ("strides", "sharing", "requires_grad")}
    if any(name != "gradients" for name, _ in inexact):
        return Counter({"not exact": 1})

    def differences(facts, others):
        return [key for key in facts if not _same(facts[key], others[key], key in inexact)]

    tally = Counter({"compared": 1, "compared to the bit": not inexact})
    for _ in range(1 + cached):
        try:
            with _thresholds(program), listening() as graphs:
                actual = observe(program, "te_ops")
        except Exception:
            if _under_aot_eager(program) is None:
                return Counter({"raises under aot_eager too": 1})
            raise
        if wrong := differences(actual, expected):
            if all(name == "strides" and _as_fake(program, actual, i) for name, i in wrong):
                return Counter({"fake tensors' strides, and not eager's": 1})
            theirs = _under_aot_eager(program)
            if ours := [key for key in differences(actual, theirs or expected) if key in wrong]:
                name, call = key = ours[0]
                raise AssertionError(f"{name} of call {call}: {actual[key]}, not {expected[key]}")
            return Counter({f"aot_eager's {wrong[0][0]}, and not eager's": 1})
    tally["regions"] = sum({id(graph): len(graph.regions) for graph in graphs}.values())
    return tally


def fault_of(program, cached=False):
    """The traceback or None, and the tally."""
    try:
        return None, check(program, cached)
    except Exception:
        return traceback.format_exc(-4), Counter(faults=1)


def _under_aot_eager(program):
    """PyTorch's own tracing, with no compiler."""
    with contextlib.suppress(Exception):
        return observe(program, "aot_eager")


def _as_fake(program, facts, call):
    """Whether PyTorch's fake tensors predict these strides. A compiler has no other guide."""
    sizes = program.sizes[call * len(program.sizes) // (max(i for _, i in facts) + 1)]
    inputs, _ = program.arguments(sizes)
    with contextlib.suppress(Exception), FakeTensorMode() as mode, torch.no_grad():
        inputs = [*map(mode.from_tensor, inputs)]
        return [*map(strides, (*inputs, *program.function()(*inputs)))] == facts["strides", call]


@contextlib.contextmanager
def _thresholds(program):
    with contextlib.ExitStack() as stack:
        if program.as_large:
            for module, names in _THRESHOLDS.items():
                stack.enter_context(mock.patch.multiple(module, **dict.fromkeys(names, 0)))
        yield


def _same(these, those, roughly=False, check_dtype=True):
    def same(x, y):
        if not isinstance(x, torch.Tensor):
            return x == y
        if x.shape != y.shape or (check_dtype and x.dtype != y.dtype):
            return False
        x, y = x.detach().double(), y.detach().double()
        return bool((x - y).abs().max() <= roughly * 0.03 * (1 + y.abs().max()))

    return len(these) == len(those) and all(map(same, these, those))
