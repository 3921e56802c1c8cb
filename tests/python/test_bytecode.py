"""The analysis knows this Python's bytecode, and claims nothing about any other."""

import ast
import contextlib
import dis
import inspect
import io
import traceback
import types

import pytest
import torch

from nestvmap import explain, vmap
from nestvmap.python import bytecode

XS = [torch.ones(n) for n in (3, 12, 2)]


@pytest.fixture
def _forgotten():
    bytecode.flow_of.cache_clear()
    yield
    bytecode.flow_of.cache_clear()


@pytest.mark.parametrize("module", [contextlib, traceback])
def test_it_finds_the_calls_that_the_source_has(module):
    source, found = inspect.getsource(module), set()
    codes = [compile(source, module.__name__, "exec")]
    for code in codes:
        codes += [c for c in code.co_consts if type(c) is types.CodeType]
        flow = bytecode.Flow(code)
        assert flow.known, code
        for path in filter(None, map(flow.callee, flow.calls)):
            if flow.steps[path.root].name.startswith(("LOAD_G", "LOAD_F", "LOAD_N", "LOAD_D")):
                found.add(".".join(flow.steps[i].value for i in (path.root, *path.attributes)))
    calls = {ast.unparse(x.func) for x in ast.walk(ast.parse(source)) if type(x) is ast.Call}
    named = {call for call in calls if call.replace(".", "").isidentifier()}
    assert found - {"super"} == named - {"super"}


@pytest.mark.usefixtures("_forgotten")
@pytest.mark.parametrize("name", ["RETURN_VALUE", "BUILD_STRING", "POP_TOP", "STORE_FAST"])
@pytest.mark.parametrize("change", ["effect", "name"])
def test_another_python_costs_only_splits(monkeypatch, capsys, name, change):
    def f(x):
        text = f"{x.shape[0]} rows"
        print(text)
        return text, x.sum() / len(x), type(x.shape[0]) is int

    stock, op = dis.stack_effect, dis.opmap[name]
    if change == "effect":
        monkeypatch.setattr(dis, "stack_effect", lambda o, *a, **k: stock(o, *a, **k) + (o == op))
    else:
        monkeypatch.setattr(bytecode, "_LISTED", bytecode._LISTED - {name})
    texts, means, _ = vmap(f, split="allow", fallback="allow")(XS)
    assert texts == ["3 rows", "12 rows", "2 rows"] and means.tolist() == [1, 1, 1]


def starred(x):
    print(*x.shape, file=(out := io.StringIO()))
    return out.getvalue()


def double_starred(x):
    print(x.shape[0], **{"file": (out := io.StringIO())})
    return out.getvalue()


def group(x):
    try:
        raise ValueError(f"{x.shape[0]}")
    except* ValueError as errors:
        text = str(errors.exceptions[0])
    return text


def helper_reads(x, read=lambda: traceback.format_exc().split()[-1]):
    try:
        raise ValueError(f"{x.shape[0]}")
    except ValueError:
        return read()


@pytest.mark.parametrize(
    "f", [lambda x: f"{x.shape[0]}", starred, double_starred, group, helper_reads]
)
def test_text_that_gets_out_is_the_examples_own(f):
    assert vmap(f, split="allow")(XS) == [f(x) for x in XS]


def test_starred_print_to_the_screen_does_not_split(capsys):
    assert explain(lambda x: print(*x.shape))(XS).passes == 1
    assert capsys.readouterr().out == "<3, 12, 2>\n"
