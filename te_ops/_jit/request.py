"""What a kernel is asked for by."""

from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from te_ops._frontend import attribute_values
from te_ops._frontend.definition import Definition
from te_ops._jit.hints import NEAR_THE_CALL, Aim
from te_ops._runtime.domain import Extents
from te_ops._runtime.target import Target
from te_ops._spec import Specs, specs_at


class Request(NamedTuple):
    definition: Definition
    specs: Specs
    #: Those that were given, normalised.
    attributes: Mapping[str, Any]
    target: Target
    #: For specs with run-time extents, their values in one call that the kernel must serve.
    extents: Extents = MappingProxyType({})
    aim: Aim = NEAR_THE_CALL

    @property
    def key(self) -> Hashable:
        """Among the requests of one definition."""
        call = (self.aim, *self.extents.items()) if self.extents else ()
        return self.specs, attribute_values.key(self.attributes), self.target, *call

    def at(self, extents: Extents) -> "Request":
        """The request for a kernel that serves these extents. One that is 0 becomes fixed."""
        empty = {name: 0 for name, value in extents.items() if value == 0}
        others = {name: value for name, value in extents.items() if name not in empty}
        return self._replace(specs=specs_at(self.specs, empty), extents=others)

    def fixed(self) -> "Request":
        """The request for that one call."""
        return self._replace(specs=specs_at(self.specs, self.extents), extents={})
