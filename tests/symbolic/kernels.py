"""Builds one kernel with run-time extents, below the caches, to run it at several sizes."""

import te_ops
from te_ops._pipeline.package import build
from te_ops._pipeline.trace import trace
from te_ops._runtime import devices
from te_ops._spec import with_extents
from te_ops._symbolic.assumptions import assuming


class Variant:
    """An op compiled for the extents `values`. `refined` has what it assumed of each by itself."""

    def __init__(self, op, specs, values, target="cpu", **options):
        self.refined, attributes = {}, op._definition.complete_attributes(op._attributes)
        while True:
            with assuming(values) as self.assumed:
                traced = trace(op._definition, specs, attributes)
                if not self.assumed.refinements:
                    self.artifact = build(traced, devices.parse_target(target), **options)
            if not self.assumed.refinements:
                break
            self.refined |= self.assumed.refinements
            specs = [spec and with_extents(spec, self.assumed.refinements) for spec in specs]
        self._executable = devices.load(self.artifact, traced.named_tuple)

    def at(self, **values):
        """A kernel of fixed shapes, for values that the assumptions allow."""
        assert all(condition.holds(values) for condition in self.assumed.conditions)
        return te_ops.Kernel(self._executable.at(values))
