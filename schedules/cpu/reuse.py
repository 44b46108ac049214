"""Value reuse: one nest of a block stores a costly value, so later ones need not recompute it.

Softmax sums exp(x − peak), and then divides the same exponentials by the sum.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from te_ops._fusion.reasons import in_bytes
from te_ops._ir import expr
from te_ops._ir.expr import Buffer, Node
from te_ops._ir.index import flatten
from te_ops._ir.nest import Nest, Write
from te_ops._symbolic.size import hint
from te_ops.schedules.arithmetic import Arithmetic
from te_ops.schedules.cpu.operations import library_calls

#: The kept values lie on a thread's stack.
MAX_BYTES = 256 << 10
_FREE = ("const", "load", "fence", "bitcast")


def keep_costly(nests: Sequence[Nest], least: int) -> tuple[list[Nest], list[Buffer], str | None]:
    """The nests, the buffers that now carry values between them, and why one is not kept, if so.

    Fewer operations than `least` are taken to be as quick as storing a value and loading it.
    """
    options = [nests] if (shared := _sharing_tables(nests)) == list(nests) else [nests, shared]
    return max((_keep_in_common(one, least) for one in options), key=lambda found: len(found[1]))


def _sharing_tables(nests: Sequence[Nest]) -> list[Nest]:
    """The nests, reading only the first of any tables that hold the same values.

    Hoisting gives each nest tables of its own, which hides that two compute the same from them.
    """
    read = {buffer for nest in nests for buffer in nest.reads}
    firsts: dict[object, Buffer] = {}
    same: dict[Buffer, Buffer] = {}
    shared = []
    for nest in nests:
        changes = {
            load: expr.node("load", load.dtype, load.args, same[load.attr], load.index)
            for load in nest.loads
            if load.attr in same
        }
        shared.append(nest.map_values(partial(expr.replace, changes=changes)) if changes else nest)
        for write in shared[-1].writes:
            if not write.reducer and (table := write.buffers[0]) in read:
                contents = nest.axes, write.offset, write.values, table.dtype, table.size
                if (first := firsts.setdefault(contents, table)) is not table:
                    same[table] = first
    return shared


def _keep_in_common(
    nests: Sequence[Nest], least: int
) -> tuple[list[Nest], list[Buffer], str | None]:
    nests, kept = list(nests), list[Buffer]()
    why_not = None
    for i in range(len(nests)):
        first = nests[i]
        later = [j for j in range(i + 1, len(nests)) if nests[j].axes == first.axes]
        while value := _costly_in_common(first, [nests[j] for j in later], least):
            buffer, offset = Buffer(value.dtype, first.size), flatten(first.axes)
            if (needed := sum(hint(b.nbytes) for b in [*kept, buffer])) > MAX_BYTES:
                why_not = (
                    f"a block's costly values would take {in_bytes(needed)} of stack,"
                    f" and may take {in_bytes(MAX_BYTES)}"
                )
                break
            kept.append(buffer)
            nests[i] = replace(first, writes=(*nests[i].writes, Write((buffer,), offset, (value,))))
            changes = {value: expr.load(buffer, offset)}
            for j in later:
                nests[j] = nests[j].map_values(partial(expr.replace, changes=changes))
    return nests, kept, why_not


def _costly_in_common(first: Nest, later: Sequence[Nest], least: int) -> Node | None:
    known = set(first.nodes)
    values = [value for nest in later for value in nest.values]
    largest = (n for n in expr.walk(values, enter=lambda n: n not in known) if n in known)
    whole = (n for n in largest if n.axes.issuperset(first.axes))
    return next((n for n in whole if _is_costly(n, least)), None)


def _is_costly(value: Node, least: int) -> bool:
    lowered = Arithmetic().value(value)
    operations = [node for node in expr.walk([lowered]) if node.op not in _FREE]
    is_random = any(node.op == "random" for node in operations)
    return len(operations) >= least or is_random or bool(library_calls([lowered]))
