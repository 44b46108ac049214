"""The guards for a call of native or skipped code, whose instructions cannot be followed."""

import contextvars
import functools
import operator
import re
import types
from collections.abc import Hashable, Sequence
from typing import Any

from te_ops._jit.guards.access_log import AccessLog
from te_ops._jit.guards.check import UNSET
from te_ops._jit.guards.objects import (
    Objects,
    container_base,
    is_a,
    is_array,
    is_constant,
    is_python,
    member,
    unwrapped,
)
from te_ops._jit.guards.packages import Kind, kind_of_module
from te_ops._torch_internals import HAS_TORCH_FUNCTION_NAMES

#: These look at no more than an argument's type or identity, or run code that is followed.
_TYPE_ONLY = {"issubclass", "type", "id", "callable", "super", "print", "eval", "exec"}
_TYPE_ONLY |= {"__build_class__", "partial", "ref", "proxy", "SimpleNamespace", "breakpoint"}
_TYPE_ONLY |= HAS_TORCH_FUNCTION_NAMES
#: These hand an argument's items on without looking into them.
_SHALLOW = {"list", "tuple", "dict", "iter", "next", "enumerate", "zip", "reversed"}
_SHALLOW |= {"keys", "values", "items", "copy", "__iter__", "__reversed__"}
#: These look attributes up by names that are data.
_BY_NAME = {"dumps", "dump", "__reduce_ex__", "__reduce__", "__getstate__", "dir"}
_BY_NAME |= {"getmembers", "getattr_static"}
_FIELD = re.compile(r"\{[^{}:]*\.")

#: Calls into these modules are impure: they read clocks, files or other processes.
_IMPURE = {"time", "posix", "io", "_io", "_socket", "subprocess", "concurrent", "multiprocessing"}
_IMPURE_NAMES = {"now", "utcnow", "today", "input", "Thread.start", "connect", "getrandbits"}
_IMPURE_NAMES |= {"load", "loadtxt", "genfromtxt", "fromfile"}
_PURE_NAMES = {"fspath", "_path_normpath", "_path_splitroot_ex", "StringIO", "BytesIO"}
_PURE_NAMES |= {"text_encoding"}
_TORCH_IMPURE = re.compile(r"rand|normal|bernoulli|multinomial|poisson|dropout|is_.*_enabled")
_TORCH_GETTER = re.compile(r"(^|_)(get|is)[_A-Z]")
#: A native function with no arguments can only return state, but for these.
_NO_STATE = {"globals", "locals", "vars", "dir", "_getframe", "exc_info", "get_ident"}
_NO_STATE |= {"allocate_lock", "copy_context"}
_RANDOM_UNLESS_SEEDED = {"default_rng", "RandomState", "Random", "SystemRandom"}

_GROWS = {"append", "appendleft", "extend", "extendleft", "insert"}
_CHANGES = {"add", "update", "remove", "discard", "sort", "reverse", "move_to_end", "rotate"}
_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)
_UNBOUND = (types.MethodDescriptorType, types.WrapperDescriptorType)
_CACHED = type(functools.cache(len))


class Calls:
    def __init__(self, log: AccessLog) -> None:
        self._log = log
        self.objects = Objects(log, self.call)
        #: The names of the last arguments of the call at hand.
        self.keywords: tuple[str, ...] = ()
        #: Each call of a cached function, and the misses of its cache before it.
        self._cached_calls: dict[Hashable, tuple[Any, int]] = {}

    def guard_cache_hits(self) -> None:
        """Guard `functools.cache` hits by repeating the call: `cache_clear` may change them."""
        for slot, (ask, misses) in self._cached_calls.items():
            if ask.func.cache_info().misses == misses:
                self._log.read("{key}()", ask.func, ask, slot)
            else:
                self._log.has_filled_cache = True
        self._cached_calls = {}

    def call(self, callee: Any, arguments: Sequence[Any], is_used: bool = True) -> bool:
        """Guard a call, and say whether the callee is followed. Keyword arguments come last."""
        if is_a(callee, functools.partial):
            self.objects.contents(callee.keywords, deep=False)
            given = [*callee.args, *arguments, *callee.keywords.values()]
            self.keywords += tuple(callee.keywords)
            return self.call(callee.func, given, is_used)
        if is_a(callee, types.MethodType):
            return self.call(callee.__func__, [callee.__self__, *arguments], is_used)
        if is_a(callee, _UNBOUND) and arguments:
            return self._method(arguments[0], callee.__name__, arguments[1:], is_used)
        if is_a(callee, _BOUND) and _has_owner(callee):
            return self._method(callee.__self__, callee.__name__, arguments, is_used)
        if is_a(callee, _CACHED):
            return self._cached(callee, arguments)
        if is_a(callee, (operator.attrgetter, operator.methodcaller, operator.itemgetter)):
            return self._getter(callee, arguments)
        if is_python(callee):
            return self._function(callee, callee.__globals__.get("__name__"), arguments, is_used)
        if is_a(callee, (type, types.BuiltinFunctionType)):
            return self._function(callee, callee.__module__, arguments, is_used)
        if is_python(method := member(type(callee), "__call__")):
            self.objects.inherited(type(callee), "__call__")
            return self.call(method, [callee, *arguments], is_used)
        if type(callee).__name__ in ("cython_function_or_method", "fused_cython_function"):
            return self._function(callee, callee.__module__, arguments, is_used)
        return self._opaque(arguments)

    def _function(self, callee: Any, module: Any, arguments: Sequence[Any], is_used: bool) -> bool:
        name, kind = callee.__name__, kind_of_module(module)
        if kind is Kind.IGNORED:
            return True
        if kind is not Kind.USER and _is_impure(callee, str(module), arguments):
            if is_used or name in ("stat", "lstat", "start"):  # These act with no result, too.
                self._log.unguarded(f"the result of `{_name(callee)}()`")
            return True
        if is_a(callee, type):
            self.objects.inherited(callee, "__init__")
        elif module == "inspect":
            for function in filter(is_python, arguments):
                self.objects.function(function)
        makers = [member(callee, n) for n in ("__new__", "__init__")] if is_a(callee, type) else []
        is_followed = any(is_python(getattr(f, "__func__", f)) for f in [callee, *makers])
        if is_followed:
            return kind is not Kind.SKIPPED or self._opaque(arguments, attributes=name in _BY_NAME)
        if kind is not Kind.USER and self._builtin(name, arguments, is_used):
            return True
        if not (arguments or is_a(callee, type) or name in _NO_STATE or kind is Kind.SKIPPED):
            if str(module).startswith("torch") and _TORCH_GETTER.search(name):
                self._log.read("{owner}()", callee)
            elif is_used:
                self._log.unguarded(f"the result of `{name}()`")
        if str(module).startswith("numpy.random") and arguments and "." in callee.__qualname__:
            self.objects.hidden_state(arguments[0])
        # A compiled helper of the user's may read any attribute of what it is given.
        by_name = name in _BY_NAME or (kind is Kind.USER and not is_a(callee, type))
        deep = name not in _SHALLOW or (name == "dict" and _has_pairs(arguments))
        return self._opaque(arguments, deep=deep, attributes=by_name)

    def _builtin(self, name: str, arguments: Sequence[Any], is_used: bool) -> bool:
        """Guards just what a well-known function reads, and says whether this is one."""
        objects = self.objects
        match name, *arguments:
            case "getattr" | "hasattr", owner, str(attribute), *_:
                objects.attribute(owner, attribute)
            case "setattr" | "delattr", owner, str(attribute), *_:
                objects.set_attribute(owner, attribute)
            case "vars", owner:
                objects.attribute(owner, "__dict__")
            case ("isinstance", owner, _) | ("type", owner):
                objects.class_of(owner)
            case "len", value:
                objects.length(value)
            case "bool", value:
                objects.truth(value)
            case "getitem", container, key:
                objects.item(container, key)
            case "reduce", function, list(path) | tuple(path), owner if function is getattr:
                objects.contents(arguments[1])
                self._path(owner, path)
            case "next", *_ if not is_used:
                pass
            case _:
                return name in _TYPE_ONLY
        return True

    def _method(self, owner: Any, name: str, arguments: Sequence[Any], is_used: bool) -> bool:
        objects = self.objects
        match name, *arguments:
            case "__getattribute__", str(attribute):
                objects.attribute(owner, attribute)
                return True
            case "__setattr__" | "__delattr__", str(attribute), *_:
                objects.set_attribute(owner, attribute)
                return True
            case "format" | "format_map", *_ if is_a(owner, str):
                return self._opaque(arguments, attributes=bool(_FIELD.search(owner)))
            case "now" | "utcnow" | "today", *_ if is_a(owner, type):
                self._log.unguarded(f"the result of `{owner.__name__}.{name}()`")
            case "get", *_ if is_a(owner, contextvars.ContextVar):
                self._log.read("{owner}.get(UNSET)", owner)
                self._log.read("{owner}.get()", owner)
            case "set" | "reset", _ if is_a(owner, contextvars.ContextVar):
                self._log.change(owner)
            case _ if name in _BY_NAME:
                objects.contents(owner, attributes=True)
            case _ if container_base(unwrapped(owner)):
                return self._of_container(unwrapped(owner), name, arguments)
            case _ if is_array(owner):
                objects.attribute(owner, name)
            case _ if is_a(owner, (tuple, frozenset)):
                objects.contents(owner)
            case _ if is_used and not (is_constant(owner) or is_a(owner, type)):
                if not (hasattr(object, name) or name == "__get__"):
                    objects.hidden_state(owner)
        return self._opaque(arguments, deep=name != "__new__")

    def _of_container(self, owner: Any, name: str, arguments: Sequence[Any]) -> bool:
        objects, log = self.objects, self._log
        match name, *arguments:
            case "get" | "__getitem__", key, *_ if is_a(owner, dict):
                objects.item(owner, key)
            case "setdefault" | "pop", key, *_ if is_a(owner, dict):
                objects.item(owner, key)
                log.change(owner)
            case "__contains__", key:
                objects.membership(owner, key)
            case "__setitem__" | "__delitem__", key, *_:
                log.write(owner, key)
            case ("__len__",):
                objects.length(owner)
            case ("clear",):
                log.write(owner)
            case _ if name in _GROWS or name in _CHANGES or name == "__init__":
                (log.update if name in _GROWS else log.change)(owner)
                if name not in ("append", "appendleft", "insert", "add"):
                    self._opaque(arguments, deep=is_a(owner, dict) and _has_pairs(arguments))
            case _:
                objects.contents(owner, deep=name not in _SHALLOW)
                if name.startswith(("pop", "__i")) and name != "__iter__":
                    log.change(owner)
                return self._opaque(arguments)
        return True

    def _cached(self, callee: Any, arguments: Sequence[Any]) -> bool:
        if kind_of_module(callee.__module__) is Kind.USER:
            count = len(arguments) - len(self.keywords)
            keywords = dict(zip(self.keywords, arguments[count:], strict=True))
            ask = functools.partial(callee, *arguments[:count], **keywords)
            slot = id(callee), self.keywords, *map(id, arguments)
            self._cached_calls.setdefault(slot, (ask, callee.cache_info().misses))
        return self._opaque(arguments)

    def _getter(self, getter: Any, arguments: Sequence[Any]) -> bool:
        make, names = getter.__reduce__()[:2]
        for owner in arguments:
            for name in getattr(make, "args", names):  # A methodcaller with keywords has `args`.
                if is_a(getter, operator.itemgetter):
                    self.objects.item(owner, name)
                elif is_a(name, str):
                    self._path(owner, name.split("."))
        return True

    def _path(self, owner: Any, names: Sequence[str]) -> None:
        for name in names[:-1]:
            if (part := self.objects.attribute(owner, name)) is UNSET:
                # Code computes this part, unseen by us: asking for it is the only way to go on.
                part = getattr(owner, name, UNSET)
            owner = part
        if names:
            self.objects.attribute(owner, names[-1])

    def _opaque(
        self, arguments: Sequence[Any], deep: bool = True, attributes: bool = False
    ) -> bool:
        """Guard the arguments of an unknown callee, which may read or call any, as `map` does."""
        getters = (operator.attrgetter, operator.methodcaller)
        attributes |= any(x is getattr or x is vars or is_a(x, getters) for x in arguments)
        for argument in arguments:
            if is_a(argument, (*_BOUND, functools.partial)):
                self._callback(argument)
            self.objects.contents(argument, deep=deep, attributes=attributes)
        return False

    def _callback(self, callee: Any) -> None:
        """Guard a function that native code will call, with arguments that we do not see."""
        if is_a(callee, functools.partial):
            self._opaque([callee.func, *callee.args, callee.keywords])
        elif container_base(callee.__self__) or is_array(callee.__self__):
            self.objects.contents(callee.__self__)
        elif _has_owner(callee):
            self._method(callee.__self__, callee.__name__, [], True)


def _has_pairs(arguments: Sequence[Any]) -> bool:
    """A dict that is made from pairs looks into each."""
    return bool(arguments) and not is_a(arguments[0], dict)


def _name(callee: Any) -> str:
    return str(callee.__qualname__ if is_python(callee) else callee.__name__)


def _has_owner(callee: Any) -> bool:
    """A native function is bound too: to its module, or to pybind11's record of it."""
    is_record = type(callee.__self__).__name__.startswith(("PyCapsule", "pybind11_"))
    return not (is_record or is_a(callee.__self__, (types.ModuleType, type(None))))


def _is_impure(callee: Any, module: str, arguments: Sequence[Any]) -> bool:
    name, package = _name(callee), module.partition(".")[0]
    if name == "open" and len(arguments) > 1 and arguments[1] in ("w", "wb", "a", "ab"):
        return False
    if name in _RANDOM_UNLESS_SEEDED:
        return all(argument is None for argument in arguments)
    if package == "torch" and not is_python(callee) and _TORCH_IMPURE.search(callee.__name__):
        return not is_a(callee, type)
    return name in _IMPURE_NAMES or (package in _IMPURE and name not in _PURE_NAMES)
