"""Decides whether to hoist per-channel work into a table, which on a GPU can cost a launch."""

from collections.abc import Collection

from te_ops._fusion.hoist import hoist
from te_ops._fusion.reasons import is_worth_a_remark
from te_ops._ir.expr import Buffer
from te_ops._ir.nest import Nest
from te_ops._ir.remarks import decline
from te_ops._symbolic.size import hint
from te_ops.schedules.cuda.config import Config

# Roughly, in instructions.
_CHEAP = {
    *("load", "cast", "exact", "add", "sub", "mul", "max", "min", "fabs"),
    *("lt", "le", "eq", "and", "or", "not", "select"),
}
_COSTLY = 10
# A thread uses a value for each of its packets, and for all of a packet if its lanes share it.
_USES = 4


def hoist_if_it_pays(nest: Nest, inputs: Collection[Buffer], config: Config) -> list[Nest]:
    *fills, rest = hoist(nest)
    # A table of earlier results is filled in the launch that makes them.
    sources = {b for fill in fills for b in fill.reads} - {
        b for fill in fills for b in fill.written
    }
    if sources.difference(inputs):
        return [*fills, rest]
    saved = _instructions(nest) - _instructions(rest)
    if fills and saved > config.launch_instructions:
        return [*fills, rest]
    if fills and is_worth_a_remark(nest):
        decline(
            "hoisting",
            nest,
            f"a table would save {saved:,} instructions,"
            f" and its launch costs as much as {config.launch_instructions:,}",
        )
    return [nest]


def _instructions(nest: Nest) -> int:
    total = 0
    for node in nest.nodes:
        if node.args:
            uses = 1 if node.axes.issuperset(nest.axes) else _USES
            if (
                nest.axes
                and nest.axes[-1] not in node.axes
                and hint(nest.axes[-1].extent) % _USES == 0
            ):
                uses *= _USES
            if nest.reduced and not node.axes & nest.reduced:
                uses *= _USES
            total += nest.size_hint // uses * (1 if node.op in _CHEAP else _COSTLY)
    return total
