"""What `Kernel.explain` would say of a graph, without the cost of generating code."""

from te_ops._codegen import backend_for
from te_ops._pipeline.observers import Pass
from te_ops._pipeline.passes import run_passes


def explain_graph(graph, target, input_names, output_names):
    names, backend = [*input_names, *output_names], backend_for(target)
    return run_passes("op", graph, names, backend, until=Pass.SCHEDULED).explanation
