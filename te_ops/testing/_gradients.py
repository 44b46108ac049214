"""Checks an op's gradients against finite differences."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from te_ops._errors import BadValue, naming
from te_ops._frontend.results import flatten
from te_ops._jit.op import Op
from te_ops._libraries import import_compiler
from te_ops._spec import is_float
from te_ops.testing._values import Mismatch, as_numpy, map_array, root_mean_square, widened

#: The step of a finite difference, the share by which it may be off, and the rounding of the op.
#: The first is for an op in float64, the second for one that computes in float32.
_PROBES = ((1e-6, 1e-6, 1e-14), (1e-3, 2e-3, 1e-6))


def check_gradients(
    op: Op,
    *inputs: Any,
    attributes: Mapping[str, Any] | None = None,
    order: int = 2,
    wrt: Sequence[int] | None = None,
    outputs: Sequence[int] | None = None,
) -> None:
    """Check `vjp(op)`, and its own gradients up to `order`, against finite differences.

    Floating-point arrays are widened to float64, and each is moved along one random direction, so
    keep them away from the op's kinks. An op that casts to float32 is checked to about 0.5%, and
    one that rounds to 16 bits fails.

    `wrt` and `outputs` are the positions of the inputs and outputs to check, by default all the
    floating-point ones: leave out those whose gradient is a convention, such as running statistics.
    """
    from te_ops._jit.gradient import vjp

    name, op = op.__name__, op.bind(**(attributes or {}))
    values = [map_array(widened, value) for value in op._definition.complete_tensors(inputs)]
    moved = _float_positions(values) if wrt is None else list(wrt)
    random = np.random.default_rng(0)
    with naming(name):
        if order < 1 or not moved:
            raise BadValue(f"nothing to check: `order` is {order}, the inputs to move are {moved}")
        for level in range(1, order + 1):
            cotangents = _random_cotangents(flatten(op(*values)), outputs, random)
            seeds = list(cotangents.values())
            backward, probe = vjp(op, wrt=moved), _PROBES[_loses_precision(op, values)]
            for position, gradient in zip(moved, backward(*values, *seeds), strict=True):
                if problem := _probe(op, values, position, cotangents, gradient, probe, random):
                    argument = op._definition.tensor_names(len(values))[position]
                    raise Mismatch(f"gradient of order {level} for `{argument}`: {problem}")
            moved = moved + [len(values) + i for i, seed in enumerate(seeds) if seed is not None]
            op, values, outputs = backward, [*values, *seeds], None


def _random_cotangents(
    results: Sequence[Any], chosen: Sequence[int] | None, random: np.random.Generator
) -> dict[int, np.ndarray | None]:
    """A cotangent for each floating-point output, by position: None for those not chosen."""
    floats = _float_positions(results)
    if chosen is not None and not (chosen and set(chosen) <= set(floats)):
        raise BadValue(f"`outputs` must be among the floating-point ones, {floats}, got {chosen}")
    return {
        i: np.asarray(random.standard_normal(results[i].shape), results[i].dtype)
        if chosen is None or i in chosen
        else None
        for i in floats
    }


def _loses_precision(op: Op, values: Sequence[Any]) -> bool:
    """Whether the op rounds a float64 to a narrower float anywhere."""
    specs = op.compile(*values)._signature.inputs
    import_compiler()
    from te_ops._pipeline.trace import trace

    graph = trace(op._definition, specs, op._definition.complete_attributes(op._attributes)).graph
    nodes = [node for stage in graph.stages for node in getattr(stage, "nodes", ())]
    return any(n.op == "cast" and is_float(n.dtype) and n.args[0].dtype == "float64" for n in nodes)


def _probe(
    op: Op,
    values: list[Any],
    position: int,
    cotangents: Mapping[int, np.ndarray | None],
    gradient: np.ndarray,
    probe: tuple[float, float, float],
    random: np.random.Generator,
) -> str | None:
    """Compare the slope of Σ cotangent·output along one direction with what `gradient` predicts."""
    given = {i: cotangent for i, cotangent in cotangents.items() if cotangent is not None}
    weights = np.concatenate([cotangent.ravel() for cotangent in given.values()], dtype=float)
    start = np.asarray(values[position])
    direction = random.standard_normal(start.shape) * (root_mean_square(start) or 1.0)
    slopes = gradient * direction

    def outputs(step: float) -> np.ndarray:
        point = np.asarray(start + step * direction)
        results = flatten(op(*values[:position], point, *values[position + 1 :]))
        return np.concatenate([widened(results[i]).ravel() for i in given])

    step, share, rounding = probe
    norm = np.linalg.norm
    measured = weights * (outputs(step) - outputs(-step)) / (2 * step)
    noise = rounding / step * (norm(weights * outputs(0)) + norm(gradient * start))
    if abs(measured.sum() - slopes.sum()) <= share * (norm(measured) + norm(slopes)) + noise:
        return None
    return f"its slope is {slopes.sum():.9g}, finite differences give {measured.sum():.9g}"


def _float_positions(values: Iterable[Any]) -> list[int]:
    return [
        position
        for position, value in enumerate(values)
        if value is not None and is_float(as_numpy(value).dtype.name)
    ]
