"""Row primitives: top-k and scatter on the last axis, which would be too slow as `te.compute`.

Each is a tagged `te.extern` stage. The schedule rules supply the code, and only TVM runs its body.
"""

from typing import Any

from te_ops._frontend import markers
from te_ops._frontend.lazy_tvm import te


def select_largest(x: Any, k: int, *, by_rank: bool) -> tuple[Any, Any]:
    """The k largest values of each row and their positions, by rank or else by position.

    NaN ranks above infinity, the two zeros tie, and a tie goes to the lower position.
    """
    shape = [*x.shape[:-1], k]
    dtypes = [str(x.dtype), "int32"]
    values, positions = _primitive(markers.SELECT_LARGEST, [x], shape, dtypes, by_rank=by_rank)
    return values, positions


def scatter_rows(values: Any, positions: Any, n: int) -> Any:
    """Rows of n zeros with the values added at their positions."""
    shape = [*values.shape[:-1], n]
    return _primitive(markers.SCATTER_ROWS, [values, positions], shape, [str(values.dtype)])


def _primitive(
    tag: str, inputs: list[Any], shape: list[Any], dtypes: list[str], **attrs: Any
) -> Any:
    from te_ops._frontend import primitive_loops

    name = tag.rpartition(".")[2]
    return te.extern(
        [shape] * len(dtypes),
        inputs,
        lambda ins, outs: getattr(primitive_loops, name)(ins, outs, **attrs),
        name=name,
        dtype=dtypes,
        tag=tag,
        attrs=attrs,
    )
