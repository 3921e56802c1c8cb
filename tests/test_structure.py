"""Imports go one way, with no cycle, and private torch names stay in the leaf modules."""

import ast
import graphlib
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "nestvmap"
LEAVES = ("errors", "_compat")
# From the bottom up. A module imports only from its own layer and those before it.
LAYERS = """errors _compat kernels nested batching report fallback interpreter python control call
compiler transform clipping install extend data trainer testing __init__""".split()  # noqa: SIM905
FAMILIES = {"elementwise", "shape", "index", "reduce", "linalg", "nn", "signal", "create"}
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
    for parts, tree in SOURCES.items():
        for name in imported(tree):
            if name.startswith("nestvmap."):
                layer = name.split(".")[1]
                assert LAYERS.index(layer) <= LAYERS.index(parts[0]), f"{parts} imports {name}"


def module_of(name):
    """The module that an imported name is, or is defined in."""
    parts = tuple(name.split(".")[1:])
    return next(p for p in (parts, (*parts, "__init__"), parts[:-1], (*parts[:-1], "__init__"))
                if p in SOURCES)  # fmt: skip


def test_no_import_cycle():
    """Imports inside functions and those for type checking count too."""
    graph = {
        parts: {module_of(name) for name in imported(tree) if name.split(".")[0] == "nestvmap"}
        for parts, tree in SOURCES.items()
    }
    assert ("compiler", "tracer") in graph["transform",]
    graphlib.TopologicalSorter(graph).prepare()  # its CycleError names the modules


def test_rules_are_in_families_and_nothing_else_in_batching_imports_them():
    for parts, tree in SOURCES.items():
        if parts[:2] == ("batching", "rules"):
            assert parts[2] in FAMILIES | {"__init__"}, parts
        elif parts[0] == "batching":
            assert not [name for name in imported(tree) if ".rules" in name], parts


def test_the_tests_mirror_the_source():
    tests = Path(__file__).parent
    for folder in {path.parent.relative_to(tests) for path in tests.rglob("test_*.py")}:
        assert (PACKAGE / folder).is_dir() or folder == Path("examples"), folder


def test_private_names_are_only_in_the_leaves():
    for parts, tree in SOURCES.items():
        if parts[0] not in LEAVES:
            assert not set(filter(is_private, torch_names(tree))), parts


def test_only_a_pass_assigns_to_its_fields():
    for parts, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                owner = ast.unparse(node.value).rpartition(".")[2]
                assert owner not in ("run", "inner", "outer"), (parts, node.lineno)
