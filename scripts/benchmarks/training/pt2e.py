"""The peer: torchao's PT2E quantisation-aware training, under torch.compile."""

import copy
from typing import Any

import torch
from torch._dynamo.utils import counters
from torchao.quantization.pt2e import graph_utils
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86


def quantization_aware(network: Any, inputs: tuple[Any, ...]) -> Any:
    """Export a float network, and give it the grids of eager mode's default x86 qconfig.

    Those are 7-bit affine activations and 8-bit symmetric weights by channel, with moving-average
    ranges. torchao's x86 recipe places them, and has none between a batch norm and a residual sum.
    """
    _recognise_functional_relu()
    config = x86.get_default_x86_inductor_quantization_config(is_qat=True, reduce_range=True)
    exported = torch.export.export(copy.deepcopy(network).train(), inputs).module()
    return prepare_qat_pt2e(exported, x86.X86InductorQuantizer().set_global(config))


def prepare(network: Any, images: Any, **options: Any) -> Any:
    """The quantisation-aware model, under Inductor unless torch.compile's `options` say else."""
    model = quantization_aware(network, (images,))
    # Observers by channel resize their buffers in the first call, which compiled code cannot do.
    with torch.no_grad():
        model(images)
    counters.clear()  # torchao has traced its patterns
    return torch.compile(model, dynamic=False, **options)


def _recognise_functional_relu() -> None:
    """Make the recipe match F.relu. Otherwise add_relu would be quantised twice."""
    groups = graph_utils.get_equivalent_types()
    graph_utils.update_equivalent_types_dict(
        [group | {"relu"} if torch.nn.ReLU in group else group for group in groups]
    )


def compilation() -> dict[str, int]:
    """What torch.compile has done since `prepare`. Anything but one whole graph is unfair."""
    from te_ops._errors import Error  # Here, so that a first step is timed with te-ops' import.

    graphs, breaks = counters["stats"]["unique_graphs"], counters["graph_break"].total()
    if (graphs, breaks) != (1, 0):
        raise Error(f"PT2E should compile once and whole, got {graphs} graphs and {breaks} breaks")
    return {
        "graphs": graphs,
        "graph_breaks": breaks,
        "calls_captured": counters["stats"]["calls_captured"],
        "cache_hits": counters["aot_autograd"]["autograd_cache_hit"],
    }
