"""Real numbers for the functions that check an argument's type in C, such as `Decimal`.

They raise without asking the number anything, and the user's handler might swallow that. So a pass
of a function that names one is traced, and each line that calls one gets real numbers first.
"""

from __future__ import annotations

import collections
import re
import types
from typing import Any

import torch

from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Rerun
from nestvmap.batching.size import NUMBERS
from nestvmap.batching.state import THREAD
from nestvmap.batching.tensor import EXACT_SIZES
from nestvmap.python.bytecode import Flow, flow_of
from nestvmap.python.numbers import sites

MODULES = frozenset(("json", "decimal", "datetime", "statistics", "fractions", "marshal"))
_OUR_TYPES = re.compile(r"(?<![\w.])(Size|Real|Flag)\b")


def _is_strict(x: Any) -> bool:
    if x is collections.deque:  # for its `maxlen`
        return True
    if type(x) is types.ModuleType:
        return x.__name__ in MODULES
    if type(x) is types.BuiltinFunctionType:
        return x.__module__ in MODULES
    x = getattr(x, "__objclass__", x) if type(x) is types.ClassMethodDescriptorType else x
    named = issubclass(type(x), (type, types.FunctionType))
    return named and str(x.__module__).partition(".")[0] in MODULES


def _is_strict_by_name(flow: Flow, i: int) -> bool:
    """`pow(2, n, 7)`, which does not ask its later arguments, and `torch.FloatTensor(n, 3)`."""
    if (path := flow.callee(i)) is None:
        return False
    name = ".".join(str(flow.steps[j].value) for j in (path.root, *path.attributes))
    given = [flow.steps[min(slot)].name for slot in flow.inputs[i][2:]]
    if name == "pow" and len(given) > 2:
        given = given[1:]
    elif not re.fullmatch(r"torch\.\w*Tensor", name):
        return False
    return not {*given} <= {"LOAD_CONST", "LOAD_SMALL_INT", "BUILD_LIST"}


def suspect(code: types.CodeType, scope: dict[str, Any], cells: list[Any]) -> bool:
    """Whether this code may call such a function."""
    names = code.co_names
    known = [*map(scope.get, names), *cells]
    if not MODULES.isdisjoint(names) or "deque" in names or any(map(_is_strict, known)):
        return True
    if not any(name == "pow" or name.endswith("Tensor") for name in names):
        return False
    flow = flow_of(code)
    return any(_is_strict_by_name(flow, i) for i in flow.calls)


def is_about_disguise(error: BaseException) -> bool:
    """Whether C code has refused a per-example number for its type."""
    refusals = TypeError, ValueError, RuntimeError
    return isinstance(error, refusals) and bool(_OUR_TYPES.search(str(error)))


def trace(frame: types.FrameType, event: str, arg: Any) -> Any:
    """For `sys.settrace`."""
    run = THREAD.run
    if run is None or run.busy or sites.package(frame) in ("nestvmap", "torch", *MODULES):
        return None
    frame.f_trace_lines = "site-packages" not in frame.f_code.co_filename
    return _follow


def _follow(frame: types.FrameType, event: str, arg: Any) -> Any:
    run: Any = THREAD.run
    if run is None:
        return None
    if getattr(run.notes.get(EXACT_SIZES), "frame", None) is frame:
        del run.notes[EXACT_SIZES]
    if event == "line":
        _prepare(run, frame)
    elif event == "exception" and is_about_disguise(arg[1]):  # the number came another way
        run.spoil(Rerun(LoopOnly.BYPASS, "size"))
    return _follow


class _Arguments:
    """True while a frame is working out the arguments of such a call."""

    def __init__(self, frame: types.FrameType, places: set[int]) -> None:
        self.frame, self.places = frame, places

    def __bool__(self) -> bool:
        return flow_of(self.frame.f_code).at(self.frame) in self.places


def _prepare(run: Any, frame: types.FrameType) -> None:
    """For each such call on this line, make its variables real, and the sizes that it reads."""
    flow, places = flow_of(frame.f_code), set[int]()
    for i in flow.calls:
        if _is_strict_by_name(flow, i) or _is_strict(flow.called(i, frame)):
            places.update(range(min(flow.inputs[i][0]), i + 1))
    if not places:
        return
    if not run.notes.get(EXACT_SIZES):
        run.notes[EXACT_SIZES] = _Arguments(frame, places)
    given = dict(frame.f_locals)
    loads = "LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE"
    names = {flow.steps[i].value for i in places if flow.steps[i].name.startswith(loads)}
    real = {name: _real(given[name], set()) for name in names & given.keys()}
    frame.f_locals.update({name: x for name, x in real.items() if x is not given[name]})


def _real(x: Any, seen: set[int]) -> Any:
    kind = type(x)
    if kind in NUMBERS:
        return x.item()
    if kind in (tuple, torch.Size):
        parts = [_real(part, seen) for part in x]
        return x if all(a is b for a, b in zip(parts, x)) else kind(parts)
    if kind in (list, dict) and id(x) not in seen:
        seen.add(id(x))
        for key, part in list(x.items() if kind is dict else enumerate(x)):
            x[key] = _real(part, seen)
    return x
