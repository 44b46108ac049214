"""The guards for one read of an object: of an attribute, an entry, or all that it holds."""

import array
import collections
import enum
import gc
import marshal
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from te_ops._jit.guards.access_log import AccessLog
from te_ops._jit.guards.check import UNSET, same
from te_ops._jit.guards.packages import Kind, is_immutable, kind_of_class, kind_of_module

#: Every call compares the arrays that are guarded, so a larger one is left unguarded.
_MAX_BYTES = 65536
_MAX_TENSOR_ELEMENTS = 1024
_MAX_OBJECTS = 256

_ENTRY = "entry({owner}, {key}, UNSET)"
_ATTRIBUTE = "getattr({owner}, {key}, UNSET)"
_CELL = "{owner}.cell_contents"

_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, type(...), object}
#: Each before its base, since these are read past the methods of a user's subclass.
_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
_BUFFERS = (bytearray, array.array, memoryview)
_VIEWS: Any = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_LAYOUT = {"shape", "ndim", "size", "dtype", "itemsize", "device", "dim", "numel", "is_cuda"}
_LAYOUT |= {"nbytes", "element_size", "is_floating_point"}


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance`, which a proxy's `__class__` can neither fool nor run code in."""
    return issubclass(type(value), kinds)


def member(kind: type, name: str, start: int = 0) -> Any:
    """What the class has under this name, with no descriptor run."""
    return next((vars(c)[name] for c in kind.__mro__[start:] if name in vars(c)), UNSET)


def is_python(function: Any) -> bool:
    return type(function) is types.FunctionType


def container_base(value: Any) -> type | None:
    return next((base for base in _CONTAINERS if is_a(value, base)), None)


def is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return is_a(value, (np.ndarray, np.void, *_BUFFERS, getattr(torch, "Tensor", ())))


def is_constant(value: Any) -> bool:
    """A number, a string, or an object of TVM's or NumPy's other than an array."""
    kind = type(value)
    if kind in _ATOMS:
        return True
    if kind_of_class(kind) not in (Kind.SKIPPED, Kind.IGNORED) or is_a(value, (type, np.ndarray)):
        return False
    has_state = kind.__module__.startswith(("numpy.random", "te_ops.torch"))
    return not (has_state or kind is np.void or _is_polynomial(value))


def _is_polynomial(value: Any) -> bool:
    return type(value) is np.poly1d or type(value).__module__.startswith("numpy.polynomial")


def unwrapped(value: Any) -> Any:
    """The dict behind a view of one."""
    while is_a(value, _VIEWS):
        value = next(x for x in gc.get_referents(value) if x is not None)
    return value


class Objects:
    """Logs the guards for each kind of read. `call` guards a call of a property or the like."""

    def __init__(self, log: AccessLog, call: Callable[[Any, list[Any]], object]) -> None:
        self.log, self._call = log, call

    def variable(self, namespace: dict[str, Any], name: str) -> None:
        """Guard a global or module attribute, or its absence: a new one could hide a builtin."""
        kind = kind_of_module(namespace.get("__name__"))
        is_fixed = kind is Kind.LIBRARY and _is_definition(namespace.get(name, UNSET), name)
        if kind in (Kind.USER, Kind.LIBRARY) and not is_fixed:
            # Nearly every op has such guards, and these are quicker than a call of `get`.
            read = "{owner}[{key}]" if name in namespace else "{key} in {owner}"
            self.log.read(read, namespace, name, name)

    def cell(self, cell: Any, name: str) -> None:
        self.log.read(_CELL, cell, slot=name)

    def function(self, function: types.FunctionType) -> None:
        """Guard a function's code and defaults, which autoreload replaces."""
        self.log.read("{owner}.__code__", function)
        if function.__defaults__:
            self.log.read("{owner}.__defaults__", function)
        for name in function.__kwdefaults__ or ():
            self.log.read("{owner}.__kwdefaults__[{key}]", function, name, name)

    def attribute(self, owner: Any, name: str) -> Any:
        """Guard an attribute. Returns it, or UNSET if code computes it, which is then followed."""
        kind = type(owner)
        if is_constant(owner) and name not in (_own_attributes(owner) or ()):
            return UNSET
        if is_a(owner, enum.Enum) and name in ("name", "value", "_name_", "_value_"):
            return UNSET
        if kind is super:
            start = owner.__self_class__.__mro__.index(owner.__thisclass__) + 1
            return self.inherited(owner.__self_class__, name, start)
        if is_a(owner, type) and name != "__name__":
            self.inherited(kind, name)
            return self.inherited(owner, name)
        if kind is types.ModuleType and name != "__dict__":
            self.variable(names := vars(owner), name)
            if name not in names and "__getattr__" in names:
                self.variable(names, "__getattr__")
                self._call(names["__getattr__"], [name])
            return names.get(name, UNSET)
        found = member(kind, name)
        if is_array(owner) and found is not UNSET:
            return self._of_array(owner, name)
        own = _own_attributes(owner)
        is_own = name in (own or ())
        if not is_own:  # The owner may be gone after the trace, but its class stays.
            self.inherited(kind, name)
            if is_a(found, (types.MethodDescriptorType, types.WrapperDescriptorType)):
                return UNSET  # What it reads is guarded when it is called.
        if not _runs_code(owner, name, found):
            return self._stored(owner, name)
        self.class_of(owner)
        if is_a(found, property) and found.fget:
            self._call(found.fget, [owner])
        elif found is UNSET and not is_own and member(kind, "__getattr__") is not UNSET:
            self.inherited(kind, "__getattr__")
            self._call(member(kind, "__getattr__"), [owner, name])
        if is_a(found, types.MemberDescriptorType):
            return self.log.read("{key}.__get__({owner})", owner, found, name)
        if member(type(found), "__set__") is UNSET and own is not None:
            self.log.read("object.__getattribute__({owner}, '__dict__')", owner, slot="__dict__")
            return self.log.read(_ENTRY, own, name, name)
        return UNSET

    def class_of(self, owner: Any) -> None:
        if kind_of_class(type(owner)) is Kind.USER:
            self.log.read("type({owner})", owner, slot="__class__")

    def inherited(self, kind: type, name: str, start: int = 0) -> Any:
        """Guard a class's attribute, and its absence from the classes that could override it."""
        for base in kind.__mro__[start:]:
            namespace = unwrapped(vars(base))
            found, whose = namespace.get(name, UNSET), kind_of_class(base)
            is_setting = whose is Kind.LIBRARY and not _is_definition(found, name)
            if (whose is Kind.USER or is_setting) and not is_immutable(base):
                self.log.read(_ENTRY, namespace, name, name)
            if found is not UNSET:
                return found if member(type(found), "__get__") is UNSET else UNSET
        return UNSET

    def set_attribute(self, owner: Any, name: str, *, updates: bool = False) -> None:
        note = self.log.update if updates else self.log.write
        note(owner, name)
        if (own := _own_attributes(owner)) is not None:
            note(unwrapped(own), name)

    def item(self, container: Any, key: Any) -> None:
        container = unwrapped(container)
        if is_a(container, dict):
            value = self.log.read(_ENTRY, container, key, key)
            if value is UNSET and is_a(container, collections.defaultdict):
                self.log.change(container)
        elif is_python(member(type(container), "__getitem__")) or is_a(container, tuple):
            self.inherited(type(container), "__getitem__")
            if is_constant(container):
                self.contents(key)
        elif is_a(container, list) and type(key) is int and -len(container) <= key < len(container):
            self.log.read("list.__getitem__({owner}, {key})", container, key, key)
        elif is_a(container, np.ndarray) and container.nbytes > _MAX_BYTES and _is_index(key):
            self._part_of_array(container, key)
        else:
            self.contents(container, deep=False)
            self.contents(key)

    def membership(self, container: Any, key: Any) -> None:
        if is_a(container, (dict, types.MappingProxyType, type({}.keys()))):
            self.log.read("dict.__contains__({owner}, {key})", unwrapped(container), key, key)
        elif is_a(container, set):
            self.log.read("set.__contains__({owner}, {key})", container, key, key)
        else:
            self.contents(container)
            self.contents(key)

    def length(self, value: Any) -> None:
        if base := container_base(value := unwrapped(value)):
            self.log.read("{key}.__len__({owner})", value, base)
        elif is_array(value):
            self.log.read("len({owner})", value)
        else:
            self.contents(value, deep=False)

    def truth(self, value: Any) -> None:
        if base := container_base(value := unwrapped(value)):
            self.log.read("{key}.__len__({owner}) > 0", value, base)
        else:
            self.contents(value, deep=False)

    def contents(self, value: Any, *, deep: bool = True, attributes: bool = False) -> None:
        """Guard everything in the value that code which is not followed could read.

        Such code reads an object of the user's through its methods, which are followed, unless it
        looks `attributes` up by name.
        """
        pending, seen = [value], {}
        while pending:
            if is_constant(part := unwrapped(pending.pop())) or id(part) in seen:
                continue
            seen[id(part)] = part
            inside = self._parts(part, deep)
            pending += inside if deep else ()
            if attributes and not (callable(part) or is_a(part, types.ModuleType)):
                pending += [self.attribute(part, name) for name in _data_names(part)]
                if len(seen) > _MAX_OBJECTS:
                    self.log.unguarded(f"{self.log.name(value)}, which is read as a whole", value)
                    return

    def _parts(self, value: Any, deep: bool) -> Iterable[Any]:
        if is_a(value, (tuple, frozenset)):
            return (tuple if is_a(value, tuple) else frozenset).__iter__(value)
        if is_a(value, types.SimpleNamespace) or _is_polynomial(value):
            return [vars(value)] if deep else ()
        if base := container_base(value):
            return self._items(value, base)
        if is_array(value):
            return self._elements(value)
        if any(_is_native(type(value), name) for name in ("__next__", "__getitem__")):
            if type(value) is not types.GenericAlias:
                self.hidden_state(value)
        elif _is_native(type(value), "__iter__"):  # A view of something else.
            return gc.get_referents(value)
        return ()

    def hidden_state(self, value: Any) -> None:
        """Report an iterator, file or generator as unguarded. What hashes by value is immutable."""
        if member(type(value), "__hash__") in (None, object.__hash__):
            self.log.unguarded(f"the state of {self.log.name(value)}", value)

    def _items(self, value: Any, base: Any) -> Iterable[Any]:
        if base in (dict, collections.OrderedDict):
            if not self.log.is_partly_written(value):
                read = "(*{key}.keys({owner}), *{key}.values({owner}))"
                return self.log.read(read, value, base)
            # What the trace has stored is its own, and the next trace will store something else.
            self.log.read("(*{key}.keys({owner}),)", value, base)
            return [self.log.read(_ENTRY, value, key, key) for key in list(dict.keys(value))]
        return self.log.read("(*{key}.__iter__({owner}),)", value, base)

    def _elements(self, value: Any) -> Iterable[Any]:
        name = self.log.name(value)
        if is_a(value, (np.ndarray, np.void, *_BUFFERS)):
            self.contents(getattr(value, "_mask", None))  # That of a masked array.
            if (view := np.asarray(value)).nbytes > _MAX_BYTES:
                self.log.unguarded(f"{name}, an array of over {_MAX_BYTES // 1024} KiB", value)
            elif view.dtype == object:
                return self.log.read("({owner}.shape, *{owner}.flat)", value)
            else:
                self.log.read("{key}({owner})", value, _array_bytes)
        elif value.device.type != "cpu":
            self.log.unguarded(f"{name}, a tensor on {value.device}", value)
        elif value.numel() > _MAX_TENSOR_ELEMENTS:
            self.log.unguarded(f"{name}, a tensor of over {_MAX_TENSOR_ELEMENTS:,} elements", value)
        else:
            self.log.read("{key}({owner})", value, _tensor_bytes)
        return ()

    def _part_of_array(self, value: Any, key: Any) -> None:
        if np.asarray(value)[key].nbytes > _MAX_BYTES or value.dtype == object:
            self._elements(value)
        else:
            read = "{key}[0]({owner}[{key}[1]])"
            self.log.read(read, value, (_array_bytes, key), (repr(key),))

    def _of_array(self, value: Any, name: str) -> Any:
        if name in _LAYOUT and not is_a(value, _BUFFERS):
            read = "({owner}.shape, {owner}.dtype, str({owner}.device))"
            self.log.read(read, value)
        elif name == "requires_grad":
            return self._stored(value, name)
        else:  # It may be a view, through which the elements are read unseen.
            self._elements(value)
        return UNSET

    def _stored(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name, UNSET)
        if same(getattr(owner, name, UNSET), value):
            return self.log.read(_ATTRIBUTE, owner, name, name)
        self.hidden_state(owner)  # Native code makes the value anew each time.
        return value


def _runs_code(owner: Any, name: str, found: Any) -> bool:
    """Whether getting the attribute binds a method or runs Python."""
    kind = type(owner)
    if is_python(member(kind, "__getattribute__")):
        return True
    has_fallback = member(kind, "__getattr__") is not UNSET
    if found is UNSET:
        return has_fallback and name not in (_own_attributes(owner) or ())
    is_field = is_a(found, (types.MemberDescriptorType, types.GetSetDescriptorType))
    if is_field and has_fallback:  # An empty slot would call `__getattr__`.
        return is_a(found, types.MemberDescriptorType)
    return not is_field and member(type(found), "__get__") is not UNSET


def _own_attributes(owner: Any) -> Any:
    try:
        return object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return None


def _data_names(owner: Any) -> list[str]:
    """The attributes of an object that are stored, on it or on a class of the user's."""
    own = _own_attributes(owner)
    names = [] if own is None else ["__dict__"]
    for base in type(owner).__mro__:
        if kind_of_class(base) is Kind.USER:
            names += [name for name in vars(base) if not name.startswith("__")]
    return names


def _is_definition(value: Any, name: str) -> bool:
    """In a library: what `def`, `class` or `import` has bound, or a name that it does not have."""
    is_code = callable(value) or member(type(value), "__get__") is not UNSET
    return value is UNSET or is_code or is_a(value, types.ModuleType) or name.startswith("__")


def _is_native(kind: type, name: str) -> bool:
    found = member(kind, name)
    return is_a(found, (types.WrapperDescriptorType, types.MethodDescriptorType))


def _is_index(key: Any) -> bool:
    return all(is_a(k, (int, np.integer, slice)) for k in (key if type(key) is tuple else [key]))


def _array_bytes(value: Any) -> tuple[Any, ...]:
    view = np.asarray(value)
    return view.shape, view.dtype, view.tobytes()


def _tensor_bytes(tensor: Any) -> tuple[Any, ...]:
    """A tensor's contents. Its version counter would miss a write through `.data` or NumPy."""
    return tensor.dtype, marshal.dumps(tensor.tolist(), 2)
