"""PyTorch's private names are used in `te_ops._torch_internals` and nowhere else."""

import ast
import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import te_ops
from te_ops import _torch_internals as internals

PACKAGE = Path(te_ops.__file__).parent
INTERNALS = sorted(Path(internals.__file__).parent.glob("*.py"))

#: PyTorch calls these protected hooks by name, so an override cannot move.
OVERRIDES = {
    "torch/_bridge/wrapped.py": {"_opoverload"},
    "torch/_core/overlay.py": {"_replicate_for_data_parallel"},
    "torch/_core/state.py": {"_apply"},
    "torch/_norm/sync_batch_norm.py": {"_check_input_dim"},
}

PRIVATE = re.compile(r"_[A-Za-z]\w*")
PRIVATE_PATH = re.compile(r"torch(\.\w+)*\.(_[A-Za-z]\w*|experimental)(\.\w+)*")


@functools.cache
def private_members():
    """Those of the objects that te-ops handles, and all that `_torch_internals` reaches for."""
    optimiser = torch.optim.SGD([torch.zeros(1)])
    objects = torch.Tensor, torch.nn.Conv2d(1, 1, 1), torch.nn.BatchNorm2d(1), optimiser
    names = {name for each in objects for name in dir(each)} | {"_opoverload"}
    for node in ast.walk(ast.Module([ast.parse(path.read_text()) for path in INTERNALS], [])):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.update(re.split("[.:]", node.value))
    return set(filter(PRIVATE.fullmatch, names))


def private_names(source):
    """The private names of PyTorch's that a module imports, reads, quotes or overrides."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imports |= {name.asname or name.name: prefix + name.name for name in node.names}
    found = set(filter(PRIVATE_PATH.fullmatch, imports.values()))

    methods = {
        member.name
        for node in nodes
        if isinstance(node, ast.ClassDef)
        for member in node.body
        if isinstance(member, ast.FunctionDef)
    }
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    # A module may have an attribute or a method of its own that is named like one of PyTorch's.
    own = methods | {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    strings = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    found |= ({node.attr for node in attributes} | strings) & private_members() - own
    if any(path.partition(".")[0] == "torch" for path in imports.values()):
        found |= methods & private_members()

    for node in attributes:
        if PRIVATE.fullmatch(node.attr):
            first, dot, rest = ast.unparse(node).removeprefix("self._").partition(".")
            strings.add(imports.get(first, first) + dot + rest)
    return found | set(filter(PRIVATE_PATH.fullmatch, strings))


@pytest.mark.parametrize(
    "source",
    [
        "import torch._inductor",
        "from torch.nn.modules.conv import _ConvNd",
        "from torch.fx.experimental import symbolic_shapes",
        "from torch.nn import functional as F; F._canonical_mask",
        "self._torch._foreach_add_",
        "sys.modules['torch']._C",
        "'torch._inductor' in sys.modules",
        "x._version",
        "getattr(module, '_state_dict_hooks')",
        "import torch\nclass A(torch.nn.Module):\n def _load_from_state_dict(self): pass",
    ],
)
def test_the_search_finds_each_kind_of_use(source):
    assert private_names(source)


def test_no_other_module_uses_a_private_name():
    # The schedules are a part of the package that lies outside its folder.
    paths = {*PACKAGE.rglob("*.py"), *(PACKAGE / "schedules").rglob("*.py")}
    paths -= {*INTERNALS, PACKAGE / "_old_modules.py"}  # Its "torch." is our own package.
    found = {
        path.relative_to(PACKAGE).as_posix(): names
        for path in paths
        if (names := private_names(path.read_text(encoding="utf-8")))
    }
    assert found == OVERRIDES


def test_the_installed_pytorch_has_every_name():
    for name in internals.PATHS:
        if torch.backends.cuda.is_built() or not name.startswith("cuda_"):
            getattr(internals, name)
    assert {internals.EXTENSION_MODULE, internals.DYNAMO_MODULE} <= sys.modules.keys()
    assert all(hasattr(torch.overrides, name[1:]) for name in internals.HAS_TORCH_FUNCTION_NAMES)
    for per_channel in (False, True):
        for backward in (False, True):
            internals.learnable_fake_quantize_op(per_channel, backward)


def test_pytorch_still_has_the_hooks_that_are_overridden():
    library_op = torch.library.custom_op("te_ops_test::op", id, mutates_args=(), schema="() -> ()")
    names = {*dir(torch.nn.BatchNorm2d), *dir(library_op)}
    assert set().union(*OVERRIDES.values()) <= names


def test_a_variable_is_read_at_each_call():
    level = internals.forward_ad_level
    with torch.autograd.forward_ad.dual_level():
        assert level() == 0
    assert level() == -1


def test_a_name_loads_no_more_of_pytorch_than_it_needs():
    script = """
import sys
from te_ops import _torch_internals
assert "torch" not in sys.modules
import torch
before = set(sys.modules)
from te_ops._torch_internals import TensorGuards, dispatch_mode_count, forward_ad_level
assert set(sys.modules) == before
assert dispatch_mode_count is torch._C._len_torch_dispatch_stack
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PACKAGE.parent)
