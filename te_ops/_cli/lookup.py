"""Find the op that a name on the command line means."""

import fnmatch
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

import te_ops
from te_ops._cli.errors import USER_FILES
from te_ops._cli.terminal import as_typed
from te_ops._errors import BadType, BadValue
from te_ops._spelling import bare, suggestion
from te_ops.ops._core.record import RECORDS, Record


def find(name: str) -> list[Record | te_ops.Op]:
    """The op of `file.py:name`, or the records that a catalogue name or pattern matches."""
    if ":" in name or name.endswith(".py"):
        return [_from_file(name)]
    return [*matching(name)]


def matching(pattern: str) -> list[Record]:
    """The records whose names match, ignoring case, hyphens and underscores."""
    found = [RECORDS[n] for n in sorted(RECORDS) if fnmatch.fnmatchcase(bare(n), bare(pattern))]
    if not found:
        hint = suggestion(pattern, RECORDS) or "; `te-ops list` names them all"
        raise BadValue(f"no op {pattern!r} in the catalogue{hint}")
    return found


def _from_file(text: str) -> te_ops.Op:
    file, _, name = (text, "", "") if text.endswith(".py") else text.rpartition(":")
    name, members = as_typed(name), _run_file(file)
    if name not in members:
        ops = [key for key, value in members.items() if isinstance(value, te_ops.Op)]
        hint = suggestion(name, members) or f"; its ops: {', '.join(ops) or 'none'}"
        problem = f"{file} has no {name!r}" if name else f"name the op, as in {file}:NAME"
        raise BadValue(problem + hint)
    member = members[name]
    if not callable(member):
        raise BadType(f"{text} should be an op or a function, got {type(member).__name__}")
    return member if isinstance(member, te_ops.Op) else te_ops.op(member)


def _run_file(file: str) -> dict[str, object]:
    path = Path(os.path.expanduser(file)).absolute()
    if not path.is_file():
        raise BadValue(f"no such file: {file}")
    USER_FILES.add(str(path))
    # As for a script, the files beside it can be imported.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    loader = importlib.machinery.SourceFileLoader(f"te_ops_user_{path.stem}", str(path))
    spec = importlib.machinery.ModuleSpec(loader.name, loader, origin=str(path))
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    module.__file__ = str(path)
    source = path.read_bytes()
    if b"\0" in source:
        raise BadValue(f"{file} is not Python source: it has null bytes; save it as UTF-8")
    try:
        # Not through the bytecode cache, which misses an edit made within a second.
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    except SystemExit:
        raise BadValue(
            f'{file} exits as it loads; put what it runs under `if __name__ == "__main__":`'
        ) from None
    return vars(module)
