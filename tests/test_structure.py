"""The layers import in one direction, and private torch names stay in the leaf modules."""

import ast
import importlib
from pathlib import Path

import pytest
import torch

PACKAGE = Path(__file__).parent.parent / "nestvmap"
LEAVES = ("errors", "_compat")
LAYERS = ["kernels", "nested", "batching", "fallback"]  # then everything else
SOURCES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def torch_names(tree):
    attributes = (ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Attribute))
    names = {
        *imported(tree),
        *(
            a.replace("Tensor.", "torch.Tensor.", 1) if a.startswith("Tensor.") else a
            for a in attributes
        ),
    }
    return {n for n in names if n.startswith("torch.") and n.replace(".", "").isidentifier()}


def is_private(name):
    return any(part.startswith("_") and not part.endswith("__") for part in name.split("."))


def test_layers():
    def rank(name):
        return -1 if name in LEAVES else LAYERS.index(name) if name in LAYERS else len(LAYERS)

    for parts, tree in SOURCES.items():
        for name in imported(tree):
            if name.startswith("nestvmap."):
                assert rank(name.split(".")[1]) <= rank(parts[0]), f"{parts} imports {name}"


def test_private_names_are_only_in_the_leaves():
    for parts, tree in SOURCES.items():
        if parts[0] not in LEAVES:
            assert not set(filter(is_private, torch_names(tree))), parts


@pytest.mark.parametrize(
    "name",
    sorted(
        {
            n
            for parts, tree in SOURCES.items()
            if parts[0] in LEAVES
            for n in torch_names(tree)
            if is_private(n)
        }
    ),
)
def test_torch_still_has(name):
    importlib.import_module("torch.nn.attention.varlen")  # defines one of the ops
    found, path = torch, "torch"
    for part in name.split(".")[1:]:
        path += f".{part}"
        found = getattr(found, part) if hasattr(found, part) else importlib.import_module(path)
    assert found is not None


def test_torch_still_has_what_is_hooked():
    from nestvmap._compat import _torch

    frames = importlib.import_module("torch._dynamo.eval_frame")
    for owner, name in (
        *(_torch.GRAD, _torch.VJP, _torch.JVP, _torch.VMAP),
        (frames, "_callback_from_stance"),
    ):
        assert callable(getattr(owner, name))
