"""Chooses the rule for one nest."""

from te_ops._ir.nest import Nest
from te_ops.schedules.cuda.config import Config
from te_ops.schedules.cuda.elementwise import Elementwise
from te_ops.schedules.cuda.inner import InnerReduction
from te_ops.schedules.cuda.outer import OuterReduction
from te_ops.schedules.cuda.transposing import Transposing

NestRule = Elementwise | Transposing | InnerReduction | OuterReduction


def schedule_nest(nest: Nest, config: Config, blocks: int) -> tuple[NestRule, Nest | None]:
    """A rule that aims at `blocks` blocks, and the nest that combines its partial results, if any.

    With one block a reduction is never split.
    """
    if not nest.reduced:
        return Transposing.match(nest, config) or Elementwise.default(nest, config, blocks), None
    if nest.axes[-1] in nest.reduced:
        return InnerReduction.default(nest, config, blocks).with_final_nest()
    return OuterReduction.default(nest, config, blocks).with_final_nest()
