"""Writes a group of nodes as a program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from te_ops._spec import Spec
from te_ops._symbolic.size import as_symbol, symbol
from te_ops.torch._backend.graphs import nodes
from te_ops.torch._backend.graphs.editing import arguments
from te_ops.torch._backend.graphs.nodes import layout_of, value_of
from te_ops.torch._backend.graphs.sizes import Extents
from te_ops.torch._backend.graphs.support import Support
from te_ops.torch._backend.regions.program import Input, Instruction, Output, Program, Value


class Outlined(NamedTuple):
    program: Program
    #: The nodes that are its inputs and its outputs.
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    #: The formula of the length of each further input, which is there only to be measured.
    rulers: list[Any]
    #: The run-time extents in the call that is being traced.
    extents: dict[str, int]


def outline(group: Sequence[fx.Node], support: Support) -> Outlined:
    members, extents = set(group), Extents()
    read = (source for node in group for source in support.sources(node))
    inputs = list(dict.fromkeys(source for source in read if source not in members))
    given = [_input(node, support, extents) for node in inputs]
    steps = _with_copies(group, support)
    for node in steps:  # This names the extents, and so settles how many inputs there are.
        _instruction(node, dict.fromkeys(node.all_input_nodes, Value(0)), extents)

    # A kernel learns its extents, and its device, from its inputs.
    lengths = {found.name for x in given for n in x.argument.shape if (found := as_symbol(n))}
    missing = [name for name in extents.formulas if name not in lengths]
    rulers = [extents.formulas[name] for name in missing] or [1] * (not inputs)
    given += [Input(Spec([n], "uint8")) for n in [*map(symbol, missing)] or rulers]

    values = {node: Value(position) for position, node in enumerate(inputs)}
    instructions: list[Instruction] = []
    for node in steps:
        if nodes.is_item(node):
            whole, item = arguments(node)
            values[node] = Value(values[whole].position, item)
        else:
            values[node] = Value(len(given) + len(instructions))
            instructions.append(_instruction(node, values, extents))

    outputs = [n for n in group if nodes.mutates(n) or _is_read_outside(n, members, support)]
    returned = (
        Output(
            values[node],
            _spec(value_of(node), extents),
            inputs.index(arguments(node)[0]) if nodes.mutates(node) else None,
        )
        for node in outputs
    )
    program = Program(tuple(given), tuple(instructions), tuple(returned))
    return Outlined(program, inputs, outputs, rulers, extents.values)


def _with_copies(group: Sequence[fx.Node], support: Support) -> list[fx.Node]:
    """The group, with each view and constant just before its first reader."""
    steps: dict[fx.Node, None] = {}

    def add(node: fx.Node) -> None:
        for operand in node.all_input_nodes:
            if support.is_copied(operand) and operand not in steps:
                add(operand)
        steps[node] = None

    for node in group:
        add(node)
    return list(steps)


def _instruction(node: fx.Node, values: dict[fx.Node, Value], extents: Extents) -> Instruction:
    def plain(x: Any) -> Any:
        if isinstance(x, fx.Node):
            return values[x] if nodes.tensors_in(value_of(x)) else plain(value_of(x))
        if isinstance(x, list | tuple):
            return [*map(plain, x)]
        return extents(x) if isinstance(x, torch.SymInt) else x

    kwargs = {name: plain(x) for name, x in node.kwargs.items()}
    results = nodes.results_of(value_of(node), extents)
    return Instruction(str(node.target), tuple(plain(node.args)), kwargs, results)


def _input(node: fx.Node, support: Support, extents: Extents) -> Input:
    x = value_of(node)
    spec = _spec(x, extents)
    if layout_of(x)[1] or support.is_computed(node):
        return Input(spec)
    return Input(spec, tuple(map(extents, x.stride())))


def _spec(x: Tensor, extents: Extents) -> Spec:
    return Spec(map(extents, x.shape), nodes.dtype_name(x), order=layout_of(x)[0].order)


def _is_read_outside(node: fx.Node, members: set[fx.Node], support: Support) -> bool:
    return any(
        _is_read_outside(user, members, support) if support.is_copied(user) else user not in members
        for user in node.users
    )
