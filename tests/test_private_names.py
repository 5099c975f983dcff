"""Other libraries' private names are used only in ``integrations/``, and they still exist."""

import ast
import re
import sys
import threading
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch

from helpers import needs_transformers_5

CORE = Path(__file__).parents[1] / "qbackends"
MODULE_PROTOCOL = {
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"),
    *("_apply", "_save_to_state_dict", "_load_from_state_dict"),
}
PYTHON = {"_getframe": sys, "_at_fork_reinit": threading.Lock(), "_replace": urlsplit("")}
OUR_KEYS = {"_label", "_offload_folder", "_saved", "_shared", "_sharers", "_uncaptured", "_viewed"}
"""Our own names that the scan cannot tell, since they are set through a string or a variable."""
RETIRED = {"_pre_quantization_dtype"}
"""The names that only transformers 4 has."""
TREES = {
    path.relative_to(CORE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(CORE.rglob("*.py"))
}
INTEGRATIONS = [file for file in TREES if file.startswith("integrations/")]


def private(names):
    return {name for name in names if re.fullmatch(r"_(?!qbackends)[A-Za-z]\w*", name)}


def members(tree):
    """The private names that the classes in ``tree`` define."""
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                names.append(node.attr)
            case ast.ClassDef():
                for line in node.body:
                    targets = getattr(line, "targets", [getattr(line, "target", line)])
                    names += [getattr(t, "id", None) or getattr(t, "name", "") for t in targets]
    return private(names)


def uses(tree):
    """The private names in attributes, absolute imports and strings, other than suffixes."""
    names, suffixes = [], set()
    for node in ast.walk(tree):  # parents come before their children
        match node:
            case ast.JoinedStr() | ast.Call(func=ast.Attribute(attr="endswith" | "removesuffix")):
                suffixes.update(ast.walk(node))
            case ast.BinOp(op=ast.Add(), right=ast.Constant()):
                suffixes.add(node.right)
            case ast.Attribute():
                names.append(node.attr)
            case ast.Constant(value=str()) if node not in suffixes:
                names.append(node.value)
            case ast.Import() | ast.ImportFrom(level=0):
                dotted = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
                names += ".".join(dotted).split(".")
    return private(names)


OURS = set().union(OUR_KEYS, *map(members, TREES.values()))
USED = set().union(*map(uses, TREES.values()))


def foreign(tree):
    return uses(tree) - OURS - MODULE_PROTOCOL - PYTHON.keys()


@cache
def words_in(package):
    """The private words in a package's source, apart from its hundreds of models."""
    if (spec := find_spec(package)) is None:
        pytest.skip(f"{package} is not installed")
    root = Path(spec.origin).parent
    files = (path for path in root.rglob("*.py") if not path.is_relative_to(root / "models"))
    return set(re.findall(r"\b_\w+", "\n".join(p.read_text(encoding="utf-8") for p in files)))


@cache
def names_in_torch():
    parameter = torch.nn.Parameter(torch.zeros(1).as_subclass(type("Sub", (torch.Tensor,), {})))
    owners = (
        *(torch, torch._C, torch.utils, torch.autograd.forward_ad, torch.ops.aten.add.Tensor),
        *(parameter, torch.nn.Identity().state_dict(), torch.nn.modules.module),
        torch.compile(torch.nn.Identity(), backend="eager"),
    )
    return {name for owner in owners for name in object.__dir__(owner)} | set(owners[-1]._modules)


@pytest.mark.parametrize(
    "line",
    [
        "module._hf_hook",
        "getattr(model, '_orig_mod', model)",
        "NAMES = ('forward', '_old_forward')",
        "from torch.utils._pytree import tree_map",
        "import torch._dynamo",
    ],
)
def test_the_scan_finds_a_planted_name(line):
    assert len(foreign(ast.parse(line))) == 1


def test_no_private_name_is_used_outside_integrations():
    outside = TREES.keys() - set(INTEGRATIONS)
    assert {(file, name) for file in outside for name in foreign(TREES[file])} == set()


@pytest.mark.parametrize("file", INTEGRATIONS)
def test_each_private_name_still_exists(file):
    needs_transformers_5()  # older releases lack names that are used only with newer ones
    overrides = members(TREES[file]) - USED  # we never read these, so a library must
    known = names_in_torch()
    if file != "integrations/pytorch.py":
        known = words_in("transformers") | words_in("accelerate") | RETIRED
    if file == "integrations/diffusers.py":
        known = words_in("diffusers") | known
    if file == "integrations/foreign_layers.py":
        known = words_in("bitsandbytes") | known
    if file == "integrations/decoding.py":
        known = known | names_in_torch()
    assert (foreign(TREES[file]) | overrides) - known == set()


def test_the_names_that_are_allowed_anywhere_still_exist():
    owners = PYTHON | dict.fromkeys(MODULE_PROTOCOL, torch.nn.Module())
    assert [name for name, owner in owners.items() if not hasattr(owner, name)] == []


PUBLIC = (
    "qbackends",
    *(f"qbackends.{name}" for name in ("decode", "formats", "methods", "toolkit")),
)


def private_imports(source):
    """The names of ours that a plugin's source uses, and that no public module exports."""
    used = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and not node.level:
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in PUBLIC:
            used.add(ast.unparse(node))
    public = {f"{module}.{name}" for module in PUBLIC for name in import_module(module).__all__}
    ours = {name for name in used if name.startswith("qbackends.")}
    return ours - public - {*PUBLIC, "qbackends.__version__"}


def test_plugins_and_examples_use_only_public_names():
    clone = Path(__file__).parents[1]
    files = [file for folder in ("plugins", "examples") for file in (clone / folder).rglob("*.py")]
    found = {file.name: names for file in files if (names := private_imports(file.read_text()))}
    assert not found
    assert len(private_imports("from qbackends.weight import fits; qbackends.registry")) == 2
