"""No patch vanishes unnoticed, and the docs list them all."""

import ast
import re
from pathlib import Path

import pytest
import torch

from nestvmap import jagged, vmap
from nestvmap._compat import _registry
from nestvmap._compat._registry import MISSING, NAMES, PATCHES, Feature
from nestvmap.compiler import parts  # noqa: F401  (it patches Dynamo)

vmap(torch.sin)(jagged([[1.0]]))  # the other patches go in on first use

ROOT = Path(__file__).parent.parent.parent
VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
# The methods of `torch._dynamo.variables` that only some releases have: the first, and the last.
RELEASES = {
    "TensorVariable.nb_index_impl": ((2, 12), None),
    "TensorVariable.nb_int_impl": ((2, 12), None),
    "TensorVariable.nb_float_impl": ((2, 12), None),
    "TensorVariable.sq_length": ((2, 12), (2, 13)),
    "TensorVariable.sq_length_impl": ((2, 14), None),
    "TensorVariable.nb_absolute_impl": ((2, 13), None),
    "TensorVariable.nb_positive_impl": ((2, 13), None),
    "builtin.IntBuiltinVariable.call_function": ((2, 16), None),
    "builtin.FloatBuiltinVariable.call_function": ((2, 16), None),
}


@pytest.mark.parametrize("path", PATCHES)
def test_the_patch_is_in_on_every_release_that_needs_it(path):
    method = path.removeprefix("torch._dynamo.variables.")
    if path.startswith("torch._dynamo.") and not path.endswith("compare_op_handlers"):
        assert (NAMES[path] is Feature.NONE) == (method in RELEASES)
    first, last = RELEASES.get(method, (VERSION, None))
    assert path not in MISSING or not first <= VERSION <= (last or VERSION)


def test_every_patch_named_here_is_made():
    assert {f"torch._dynamo.variables.{method}" for method in RELEASES} <= PATCHES.keys()


def test_the_docs_list_every_patch():
    section = (ROOT / "docs/torch.md").read_text().partition("## Patches")[2]
    listed = re.findall(r"^\| `([\w.]+)` \| (.+) \|$", section, re.M)
    assert dict(listed) == PATCHES


def test_a_patch_goes_in_once(monkeypatch):
    monkeypatch.setattr(_registry, "PATCHES", {})
    monkeypatch.setattr(_registry, "NAMES", {})
    monkeypatch.setattr(ast, "target", lambda: 1, raising=False)
    for _ in range(2):
        _registry.patch("ast.target", "", lambda stock: lambda: stock() + 1, Feature.NONE)
    assert ast.target() == 2


def test_a_function_by_another_name_still_compiles_outside_a_call():
    class Steep(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: g * 3)

    steep, x = Steep.apply, torch.ones((), requires_grad=True)
    torch.compile(lambda x: steep(x), backend="eager", fullgraph=True)(x).backward()
    assert x.grad == 3
