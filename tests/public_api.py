"""Lists what is public, and says which changes to that list would break a released program.

`python -m tests.public_api` records additions in public_api.txt.
"""

import ast
import dataclasses
import importlib
import inspect
import re
import sys
from pathlib import Path

import typer

import te_ops
from te_ops._cli import app

LISTING = Path(__file__).with_suffix(".txt")
HEADER = "# What releases have promised. Record additions with `python -m tests.public_api`.\n"
MODULES = ("te_ops", "te_ops.lang", "te_ops.testing", "te_ops.ops", "te_ops.torch", "te_ops.relax")
MANUAL = "".join(page.read_text("utf-8") for page in LISTING.parent.parent.glob("docs/*.md"))
NOT_CONSTRUCTED = (te_ops.Op, te_ops.Kernel, te_ops.Error)


def recorded():
    return LISTING.read_text(encoding="utf-8").splitlines()[1:]


def present():
    lines = []
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            lines += _describe(f"{module.__name__}.{name}", getattr(module, name))
    return [*lines, *_command("te-ops", typer.main.get_command(app))]


def _describe(name, value):
    if inspect.isclass(value):
        yield name if value in NOT_CONSTRUCTED else name + _signature(value)
        yield from _members(name, value)
    elif inspect.isfunction(value) or isinstance(value, te_ops.Op):
        result = _result_type(value)
        fields = f" -> {', '.join(result._fields)}" if hasattr(result, "_fields") else ""
        yield name + _signature(value) + fields
        if dataclasses.is_dataclass(result):
            yield from _members(f"{name}.<result>", result)
    else:
        yield name


def _members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("te_ops")]
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    members = {member for base in ours for member in vars(base)} | {f.name for f in fields}
    if theirs := [base for base in kind.__mro__ if base.__module__.startswith("torch.")]:
        # A layer promises PyTorch's interface and the methods in the manual, and no more.
        members &= {*dir(theirs[0]), *re.findall(r"[.`](\w+)\(", MANUAL)} - {"extra_repr"}
    for member in sorted(m for m in members if m == "__call__" or not m.startswith("_")):
        value = getattr(kind, member, None)
        yield f"{name}.{member}{_signature(value) if inspect.isroutine(value) else ''}"


def _result_type(function):
    function = inspect.unwrap(function)
    result = inspect.signature(function).return_annotation
    return function.__globals__.get(result) if isinstance(result, str) else result


def _signature(function):
    """Without annotations, and with `...` for a default that is no literal."""

    def plain(parameter):
        default = parameter.default
        try:
            ast.literal_eval(repr(default))
        except (ValueError, SyntaxError):
            default = default if default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = map(plain, inspect.signature(function).parameters.values())
    return str(inspect.Signature([*parameters])).replace("=Ellipsis", "=...")


def _command(name, command):
    def usage(argument):
        text = argument.name.upper() + "..." * (argument.nargs == -1)
        return text if argument.required else f"[{text}]"

    options = [p for p in command.params if p.opts[0].startswith("-")]
    yield " ".join([name, *(usage(p) for p in command.params if p not in options)])
    for option in options:
        for flag in (*option.opts, *option.secondary_opts):
            facts = {
                "VALUE": not option.is_flag,
                "(repeats)": option.multiple,
                "(required)": option.required,
                f"(default: {option.default})": option.default not in (None, False),
            }
            yield " ".join([name, flag, *(fact for fact in facts if facts[fact])])
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", subcommand)


def breakages(old, new):
    """The released lines that `new` does not honour, and the flags that it newly requires."""
    functions = dict(_split(line) for line in new if line.startswith("te_ops"))
    broken = []
    for line in (line for line in old if line not in new):
        name, signature = _split(line)
        if not (signature and functions.get(name) and _accepts(functions[name], signature)):
            broken.append(line)
    for line in (line for line in new if line not in old and "(required)" in line):
        if any(released.startswith(line.partition(" -")[0]) for released in old):
            broken.append(line)
    return broken


def _split(line):
    name, bracket, rest = line.partition("(")
    return name, bracket + rest


def _accepts(new, old):
    """Whether every call that `old` took means the same to `new`, and gets the same results."""
    (after, results), (before, old_results) = _parse(new), _parse(old)
    positional = [name for name, p in before.items() if p.kind <= p.VAR_POSITIONAL]
    kept = all(
        name in after and after[name].kind == p.kind and p.default in (p.empty, after[name].default)
        for name, p in before.items()
    )
    added = [p for name, p in after.items() if name not in before]
    optional = all(p.default is not p.empty or "VAR" in p.kind.name for p in added)
    return (
        kept and optional and [*after][: len(positional)] == positional and results == old_results
    )


def _parse(signature):
    parameters, _, results = signature.partition(" -> ")
    return inspect.signature(eval(f"lambda {parameters[1:-1]}: None")).parameters, results


if __name__ == "__main__":
    if broken := breakages(recorded(), present()):
        sys.exit("\n".join(["Nothing was recorded, since these would break:", *broken]))
    LISTING.write_text(HEADER + "\n".join(present()) + "\n", encoding="utf-8")
