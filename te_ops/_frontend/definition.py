"""An op's function, and what its signature says about tensors and attributes."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from te_ops._errors import BadType, naming
from te_ops._spelling import suggestion

#: In `Definition.attributes`, the default of an attribute that has none.
REQUIRED: Any = inspect.Parameter.empty

_RESERVED = {"out": "a call's outputs", "dout": "a bprop's cotangents"}


def star_hint(name: str) -> str:
    """The hint for an error whose likely cause is an attribute declared as a tensor."""
    return f"if `{name}` is an attribute, put a `*` before it in the function's parameters"


class Definition:
    """An op's function and signature, shared by every copy that `bind` makes.

    `tensors` names the positional parameters, of which the first `required` have no default.
    `variadic` names a `*args` parameter. `attributes` maps each keyword-only parameter to its
    default. `rule` is the registered bprop. `identity` is set where a name and this package's
    source fix the maths, so that the disk cache can find a kernel without tracing. `origin` is
    the definition that a gradient is made from, and otherwise this one. `dynamic` is the argument
    of `te_ops.op`, or a function that gives a call's axes their run-time extents.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        identity: str | None = None,
        parent: "Definition | None" = None,
        dynamic: bool | Callable[..., Any] | None = None,
    ) -> None:
        self.function = function
        self.origin: Definition = parent.origin if parent else self
        self.dynamic: Any = parent.dynamic if parent and dynamic is None else dynamic
        self.warned: set[object] = set()  # the lines that read what cannot be guarded
        self.name: str = name or str(getattr(function, "__name__", type(function).__name__))
        self.identity = identity
        self.rule: Callable[..., Any] | None = None
        self.follower: Callable[..., Any] | None = None  # see `_jit.dynamic.follows`
        self.is_layer = False  # whether a new batch size must compile nothing
        self.gradients: dict[object, Definition] = {}  # those that vjp and grad have made
        self.memory: Any = None  # the in-memory kernel cache, which `_jit` manages
        self.unversioned: tuple[int, ...] = ()  # outputs whose version `out=` does not bump
        self.output_orders: Sequence[Sequence[int]] = ()  # if not those of the inputs
        self.tensors: tuple[str, ...] = ()
        self.required = 0
        self.variadic: str | None = None
        self.attributes: dict[str, Any] = {}
        self.takes_any_attribute = False
        with naming(self.name):
            for parameter in _parameters(function):
                self._add(parameter)

    def _add(self, parameter: inspect.Parameter) -> None:
        name, default = parameter.name, parameter.default
        if parameter.kind is parameter.VAR_POSITIONAL:
            self.variadic = name
        elif parameter.kind is parameter.VAR_KEYWORD:
            self.takes_any_attribute = True
        elif parameter.kind is parameter.KEYWORD_ONLY:
            _refuse_reserved(name)
            self.attributes[name] = default
        elif default is REQUIRED or default is None:
            self.tensors += (name,)
            self.required += default is REQUIRED
        else:
            raise BadType(
                f"`{name}` is positional, so it is a tensor and can only default to None, "
                f"but its default is {default!r}; {star_hint(name)}"
            )

    def tensor_names(self, count: int) -> tuple[str, ...]:
        """A name for each of `count` tensors."""
        extra = (f"{self.variadic}[{i}]" for i in range(count - len(self.tensors)))
        return (*self.tensors[:count], *extra)

    def complete_tensors(self, given: Sequence[Any]) -> tuple[Any, ...]:
        """Check the number of tensors, and put None for the optional ones left out."""
        if len(given) < self.required:
            missing = ", ".join(f"`{name}`" for name in self.tensors[len(given) : self.required])
            raise BadType(f"missing {missing}: {self._expected_tensors()}, got {len(given)}")
        if len(given) > len(self.tensors) and not self.variadic:
            keywords = ", ".join(self.attributes)
            hint = f"; attributes go by keyword ({keywords})" if keywords else ""
            raise BadType(f"{self._expected_tensors()}, got {len(given)}{hint}")
        return (*given, *[None] * (len(self.tensors) - len(given)))

    def _expected_tensors(self) -> str:
        count = len(self.tensors)
        number = f"{self.required} to {count}" if self.required < count else str(count)
        if self.variadic:
            number = f"{self.required} or more"
        return f"expected {number} tensor{'s' * (number != '1')} ({', '.join(self.tensors)})"

    def check_attribute_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.attributes:
                continue
            if name in self.tensors:
                raise BadType(f"`{name}` is a tensor, and goes by position; {star_hint(name)}")
            _refuse_reserved(name)
            if not self.takes_any_attribute:
                hint = suggestion(name, self.attributes, "`")
                known = ", ".join(self.attributes) or "none"
                raise BadType(f"unknown attribute `{name}` (its attributes: {known}){hint}")

    def complete_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Check the attributes' names, and add the defaults of those left out."""
        self.check_attribute_names(given)
        attributes = {**self.attributes, **self.present_defaults(), **given}
        for name, value in attributes.items():
            if value is REQUIRED:
                raise BadType(f"missing attribute `{name}`, which has no default")
        return attributes

    def present_defaults(self) -> dict[str, Any]:
        """The attributes' defaults as they are now, since autoreload may have changed them."""
        parameters = () if self.identity else _parameters(self.origin.function)
        return {p.name: p.default for p in parameters if p.name in self.attributes}


def _parameters(function: Callable[..., Any]) -> Iterable[inspect.Parameter]:
    try:
        return inspect.signature(function).parameters.values()
    except (TypeError, ValueError) as error:
        raise BadType(f"an op is made from a Python function, got {function!r}") from error


def _refuse_reserved(name: str) -> None:
    if name in _RESERVED:
        raise BadType(f"`{name}` cannot be an attribute: the name is kept for {_RESERVED[name]}")
