"""`report`: what `accelerate` has replaced in a model, what it has not, and why."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import nn

from te_ops.torch._accelerate import ANY_MODEL, check_model, objection, replacements_for
from te_ops.torch._core.overlay import overlay_of
from te_ops.torch._core.replacement import Replacement, own_class
from te_ops.torch._core.state import Tracking

_NAMES_SHOWN = 3


@dataclass(frozen=True, repr=False)
class Report:
    """The layers that run on te-ops' kernels and those that do not, by `named_modules` name."""

    #: The class of each module that runs on te-ops' kernels.
    replaced: dict[str, str] = field(default_factory=dict)
    #: The class of each other layer, and the reason: "Conv2d: te-ops has no faster version".
    left_alone: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        # They compute nothing, and fusing a model's modules leaves many.
        left = {
            name: why for name, why in self.left_alone.items() if not why.startswith("Identity:")
        }
        sections = *_section("Replaced", self.replaced), *_section("Left alone", left)
        return "\n".join([*sections, f"{ANY_MODEL}, and te_ops.torch.explain says how."])


def report(model: nn.Module) -> Report:
    """Which of the model's layers run on te-ops' kernels now, and why the others do not."""
    check_model("report", model)
    known, found = replacements_for(model), Report()
    # Such as the observer of a fake-quantise module, whose kernel does the observing.
    absorbed = {
        part for m in model.modules() if isinstance(m, Replacement) for part in m.children()
    }
    for name, module in model.named_modules():
        if module in absorbed:
            continue
        kind = type(module).__name__
        if overlay_of(module) or isinstance(module, Replacement | Tracking):
            found.replaced[name] = kind
        elif reason := objection(module, known):
            found.left_alone[name] = f"{kind}: {reason}"
        elif own_class(module) in known:
            found.left_alone[name] = f"{kind}: accelerate has not been called on it"
        elif _is_layer(module):
            found.left_alone[name] = f"{kind}: te-ops has no faster version"
    return found


def _is_layer(module: nn.Module) -> bool:
    """Whether the module is more than a container of other modules."""
    return not any(True for _ in module.children()) or bool([*module.parameters(recurse=False)])


def _section(title: str, entries: dict[str, str]) -> Iterable[str]:
    yield f"{title}: {len(entries)}"
    groups = defaultdict(list)
    for name, text in entries.items():
        groups[text].append(name or "the model itself")
    for text, names in groups.items():
        more = ", ..." if len(names) > _NAMES_SHOWN else ""
        yield f"{len(names):5} {text} ({', '.join(names[:_NAMES_SHOWN])}{more})"
