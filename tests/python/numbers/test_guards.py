"""Python cannot tell a stand-in from what it stands for, wherever the code is and whoever looks."""

import builtins
import collections
import contextlib
import cProfile
import dis
import functools
import json
import math
import operator
import sys
import threading
from decimal import Decimal
from math import sqrt
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import nestvmap
from nestvmap import explain, vmap
from nestvmap.python.numbers import survey

XS = [torch.arange(float(n)) + n for n in (3, 5, 2, 12)]
ALLOW = {"split": "allow", "fallback": "allow"}
STRICT = {"split": "error", "fallback": "error"}


def same_text(f, **options):
    """`f`'s answers are the loop's, in a first call and a second."""
    for _ in range(2):
        assert vmap(lambda x: repr(f(x)), **ALLOW | options)(XS) == [repr(f(x)) for x in XS]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (type(len(x)), type(x.sum().item()), type(x), x.__class__),
        lambda x: [*map(type, x.shape)],
        lambda x: type("Made", (), {}).__module__,
        lambda x: [hasattr(x.shape[0], a) for a in ("values", "item", "node", "run", "real")],
        lambda x: (getattr(x, "dims", 0), hasattr(x, "packed"), hasattr(x, "shape")),
        lambda x: dir(x.shape[0]) == dir(0),
    ],
)
def test_classes_and_attributes_cost_no_split(f):
    same_text(f, **STRICT)


def is_set(flag):
    return flag is True


def matches(x):
    match x.shape[0] > 2:
        case True:
            return "long"
    return "short"


def written_to(x):
    pair = torch.zeros(2)
    pair[0] = x.sum()
    return str(pair)


def message(action):
    try:
        action()
    except Exception as error:
        return str(error)


def same_length(x):
    n = len(x)
    return n is x[:3].shape[0]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: is_set(x.shape[0] > 2),
        lambda x: (len(x) > 2 and len(x) < 9) is False,
        lambda x: (lambda: (x.shape[0] > 2) & True)() is True,
        lambda x: [x.sum().item() > 9][0] is True,
        matches,
        written_to,
        lambda x: nestvmap.cond(len(x) > 2, lambda: True, lambda: False) is True,
        lambda x: operator.is_(len(x) > 2, True),
        lambda x: (functools.partial(type)(len(x)), getattr(len(x), "__dict__", None)),
        lambda x: [message(lambda: x.view(7)), message(lambda: x.nothing), message(x)],
        same_length,
        lambda x: (str(x), f"{x[:1]}", repr([x.sum()]), str(x * torch.ones(1, requires_grad=True))),
        lambda x: int(sum([1e16, x.sum().item() + 1, -1e16])),
    ],
)
def test_identity_and_text_are_the_loops(f):
    same_text(f)


def test_a_flag_that_goes_to_torch_stays_batched():
    def f(x, training=False):
        long = x.shape[0] > 2
        return nestvmap.cond(long & (training is False), x.sum, x.mean) * long

    assert explain(f, **STRICT)(XS).result.tolist() == [f(x).item() for x in XS]


class Score:
    def __init__(self, value):
        self.value = value

    def __float__(self):
        return self.value


class Quiet:
    def __enter__(self):
        pass

    def __exit__(self, kind, error, trace):
        return kind is TypeError


HANDLERS = {
    "named": "try: return use(x)\n except TypeError: pass",
    "any": "try: return use(x)\n except (KeyError, Exception): pass",
    "tuple": "try: return use(x)\n except ERRORS: pass",
    "attribute": "try: return use(x)\n except builtins.TypeError: pass",
    "bare": "try: return use(x)\n except: pass",
    "suppress": "with contextlib.suppress(TypeError): return use(x)",
    "exit": "with Quiet(): return use(x)",
}
REFUSERS = {
    "float": lambda x: float(Score(x.sum().item())),
    "unnamed": lambda x, make=collections.deque: make((), x.shape[0]).maxlen,
    "Decimal": lambda x, make=Decimal: make(len(x)),
}


def module(source, name="helpers", **names):
    scope = {"__name__": name, **names}
    exec(compile(source, f"/usr/lib/python3/dist-packages/{name}.py", "exec"), scope)
    return scope


def in_a_library(f):
    """`f`, behind a function that can reach more modules than get shadows at once."""
    names = [f"part{i}" for i in range(survey.MOST_SCOPES)]
    parts = {name: module("f = lambda x: type(x)", name)["f"] for name in names}
    source = f"def entry(x): return f(x) if x.ndim else ({', '.join(names)})"
    return module(source, "library", f=f, **parts)["entry"]


@pytest.fixture(autouse=True)
def _nothing_learnt():
    survey._SURVEYS.clear()
    survey._BY_ROUTE.clear()


@pytest.mark.parametrize("refuser", REFUSERS)
@pytest.mark.parametrize("handler", HANDLERS)
def test_a_swallowed_refusal_is_noticed(handler, refuser):
    names = {"builtins": builtins, "contextlib": contextlib, "Quiet": Quiet, "ERRORS": (TypeError,)}
    f = module(f"def f(x):\n {HANDLERS[handler]}", use=REFUSERS[refuser], **names)["f"]
    same_text(f)
    same_text(in_a_library(f))


def test_a_handler_for_something_else_costs_nothing():
    def f(x):
        try:
            len(None)
        except TypeError:
            return x / x.shape[0]

    assert explain(f, **STRICT)(XS).passes == 1


def test_an_attribute_that_is_tried():
    def f(x):
        try:
            return x.shape[0].values
        except AttributeError:
            return "none"

    same_text(f)


def test_a_size_has_no_method_that_an_int_lacks():
    with pytest.raises(AttributeError, match="'int' object has no attribute 'item'"):
        vmap(lambda x: x.shape[0].item(), **ALLOW)(XS)
    assert explain(lambda x: (x.shape[0] * x.sum()).item(), **STRICT)(XS).passes == 1


def test_a_library_costs_one_extra_pass_once_and_only_its_modules_that_run_are_touched():
    source = "def f(x): return x.sum() / len(x) * (type(x.shape[0]) is int)"
    f = in_a_library(module(source)["f"])
    for passes in (2, 1):
        report = explain(f, **STRICT)(XS)
        assert report.passes == passes and report.result.tolist() == [x.mean().item() for x in XS]
    (found,) = survey._SURVEYS.values()
    assert [scope["__name__"] for scope, _ in found.shadows.values()] == ["helpers"]


@pytest.mark.parametrize("tool", ["debugger", "profiler", "mock"])
def test_tools_change_no_result(tool):
    source = f"def f(x):\n {HANDLERS['named']}"
    f, before = in_a_library(module(source, use=REFUSERS["Decimal"])["f"]), sys.gettrace()
    with contextlib.ExitStack() as stack:
        if tool == "debugger":
            stack.callback(sys.settrace, before)
            sys.settrace(lambda *_: None)
        elif tool == "profiler":
            stack.enter_context(cProfile.Profile())
        else:
            stack.enter_context(mock.patch("random.random"))
            stack.enter_context(mock.patch("numpy.random.random"))
        same_text(f)


def test_other_threads_get_the_real_functions():
    seen = []

    def f(x):
        thread = threading.Thread(target=lambda: seen.append((sqrt, type(math), type(x))))
        thread.start()
        thread.join()
        return x / sqrt(len(x)) / math.log(x.shape[0])

    vmap(f, **ALLOW)(XS)
    assert seen[0][:2] == (math.sqrt, type(sys))


def test_a_module_is_as_it_was_after_a_pass():
    scope = module("from math import sqrt\nf = lambda x: x / sqrt(len(x))\nhot = lambda: abs(-1)")
    before = list(scope.items())
    assert explain(scope["f"], **STRICT)(XS).passes == 1
    for _ in range(500):
        scope["hot"]()
    steps = {op.opname for op in dis.get_instructions(scope["hot"], adaptive=True)}
    assert list(scope.items()) == before and (sys.gettrace() or "LOAD_GLOBAL_BUILTIN" in steps)


def test_another_thread_loses_no_global_while_passes_come_and_go():
    source = "count = 0\nf = lambda x: x / len(x)\n"
    source += "def work():\n global count\n for _ in range(100_000): count += len('a')"
    scope, interval = module(source), sys.getswitchinterval()
    thread = threading.Thread(target=scope["work"])
    sys.setswitchinterval(1e-5)
    try:
        thread.start()
        while thread.is_alive():
            vmap(scope["f"])(XS)
    finally:
        sys.setswitchinterval(interval)
    assert scope["count"] == 100_000


def test_math_that_the_function_imports():
    def f(x):
        import math

        return x.sum() / math.sqrt(x.shape[0])

    before = list(vars(math))
    assert explain(f, **STRICT)(XS).passes == 1 and list(vars(math)) == before


def test_a_checkpoint_gets_the_same_answers_when_it_is_recomputed():
    block = lambda t: t.sin() if type(t.shape[0]) is int else t.cos()
    f = lambda x: checkpoint(block, x * 2, use_reentrant=False)
    nestvmap.testing.assert_matches_loop(f, XS, **STRICT)


def test_a_strict_class_can_be_used_in_any_way():
    class Encoder(json.JSONEncoder):
        def __init__(self):
            json.JSONEncoder.__init__(self, indent=1)

    same_text(lambda x: (Encoder().indent, Decimal.__new__(Decimal, len(x)), Decimal.__name__))


def test_compiled_code_gets_the_loops_answers():
    def typed(x):
        return x.sum() * (type(x.shape[0]) is int and type(x) is torch.Tensor)

    for f, whole in ((typed, True), (lambda x: x.sum() * ((x.shape[0] > 2) is not True), False)):
        compiled = torch.compile(vmap(f, **ALLOW), backend="eager", fullgraph=whole)
        assert compiled(nestvmap.jagged(XS)).tolist() == [f(x).item() for x in XS]
