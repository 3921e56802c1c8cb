"""What has been learnt about a function: which of the calls in its code need a twin."""

from __future__ import annotations

import builtins
import functools
import math
import os
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from nestvmap.python.bytecode import Flow, flow_of
from nestvmap.python.numbers import strict
from nestvmap.python.numbers.shadows import MATH_MODULE, Builtin, Imported, Shadow
from nestvmap.python.numbers.twins import MATH, TWINS

Scope = dict[str, Any]
# These call `int` and `float` to get what their C code takes.
_WANT_REAL = sys.stdlib_module_names | {"nestvmap", "torch", "numpy", "scipy"}
_BUILTINS = frozenset(("len", "int", "float", "min", "max"))
_FUNCTIONS = {id(twin): twin.__wrapped__ for twin in TWINS.values()}  # type: ignore[attr-defined]
_LEARNT: weakref.WeakSet[types.CodeType] = weakref.WeakSet()
_PLANS: dict[Any, Plan] = {}
MOST_PLANS = 1024


def takes_numbers(scope: Scope) -> bool:
    """Whether the code of this module may be given a per-example number for a real one."""
    return str(scope.get("__name__")).partition(".")[0] not in _WANT_REAL


class Plan:
    def __init__(self, f: Any) -> None:
        self.sites: dict[tuple[int, int], str] = {}  # by a code's id and an offset: the name called
        self.codes: dict[tuple[int, int], types.CodeType] = {}  # by its id and its globals'
        self.shadows: frozenset[Shadow] = frozenset()
        self.refused = False  # its numbers must be real, as it keeps them or computes a lot
        self.strict = False  # it may call something that takes only a real number
        for code, scope, cells in _reach(f):
            if code in _LEARNT:
                self.learn(code, scope)
            library = f"{os.sep}site-packages{os.sep}" in code.co_filename
            self.strict = self.strict or (not library and strict.suspect(code, scope, cells))

    def knows(self, code: types.CodeType, scope: Scope) -> bool:
        return (id(code), id(scope)) in self.codes

    def learn(self, code: types.CodeType, scope: Scope) -> None:
        """Give a twin to each call in this code that has one."""
        if self.knows(code, scope) or not takes_numbers(scope):
            return
        names = code.co_names
        if any(n in _BUILTINS or n in MATH or _imported(scope, n) for n in names):
            flow = flow_of(code)
            for i in flow.calls:
                if found := shadow_for(flow, i, scope):
                    step = flow.steps[found[0]]
                    self.sites[id(code), step.offset] = step.value
                    self.shadows |= {found[1]}
            _LEARNT.add(code)
        self.codes[id(code), id(scope)] = code


def _imported(scope: Scope, name: str) -> Any:
    found = scope.get(name)
    found = _FUNCTIONS.get(id(found), found)
    return found if id(found) in TWINS and type(found) is not type else None


def shadow_for(flow: Flow, i: int, scope: Scope) -> tuple[int, Shadow] | None:
    """The step that loads what step `i` calls, and what would make that a twin."""
    if (path := flow.callee(i)) is None or _feeds_range(flow, i):
        return None
    kind, name = flow.steps[path.root][:2]
    if path.attributes:
        last = path.attributes[-1]
        is_math = name == "math" or scope.get(name) is math
        known = is_math and len(path.attributes) == 1 and flow.steps[last].value in MATH
        return (last, MATH_MODULE) if known else None
    if kind != "LOAD_GLOBAL":
        return None
    if name in _BUILTINS and name not in scope and id(getattr(builtins, name)) in TWINS:
        return path.root, Builtin.of(scope, name, getattr(builtins, name))
    function = _imported(scope, name)
    return None if function is None else (path.root, Imported.of(scope, name, function))


def _feeds_range(flow: Flow, i: int) -> bool:
    """`range(len(x))` splits the batch whatever `len` gives."""
    paths = [flow.callee(user) for user in flow.users[i]]
    return bool(paths) and all(p and flow.steps[p.root].value == "range" for p in paths)


def plan_for(f: Any) -> Plan:
    """Functions share a plan if they have the same code, and so has what they close over."""
    key = _kind(f)
    if type(f) is types.FunctionType:
        key = key, id(f.__globals__), *map(_kind, _cells(f))
    if (plan := _PLANS.get(key)) is None:
        if len(_PLANS) >= MOST_PLANS:
            _PLANS.clear()
        plan = _PLANS[key] = Plan(f)
    return plan


def _kind(x: Any) -> Any:
    kind = type(x)
    if kind is functools.partial or kind is types.MethodType:
        return _kind(x.func if kind is functools.partial else x.__func__)
    if kind is types.FunctionType:
        return x.__code__
    return x if kind is type else kind


def _cells(f: types.FunctionType) -> list[Any]:
    found = []
    for cell in f.__closure__ or ():
        try:  # noqa: SIM105
            found.append(cell.cell_contents)
        except ValueError:  # it has no value yet
            pass
    return found


def _reach(f: Any) -> Iterator[tuple[types.CodeType, Scope, list[Any]]]:
    """The code that `f` is likely to run. This looks into no container, as one may be huge."""
    pending, seen = [f], {}
    while pending:
        x = pending.pop()
        kind = type(x)
        if id(x) in seen:
            continue
        seen[id(x)] = x
        if kind is types.FunctionType:
            cells = [*_cells(x), *(x.__defaults__ or ())]
            pending += cells
            codes = [x.__code__] if takes_numbers(x.__globals__) else []
            for code in codes:
                codes += [c for c in code.co_consts if type(c) is types.CodeType]
                pending += map(x.__globals__.get, code.co_names)
                yield code, x.__globals__, cells
        elif kind is types.MethodType:
            pending += x.__func__, x.__self__
        elif kind is functools.partial:
            pending += x.func, *x.args, *x.keywords.values()
        elif kind in (staticmethod, classmethod):
            pending.append(x.__func__)
        elif issubclass(kind, type):
            for base in x.__mro__:
                if takes_numbers({"__name__": base.__module__}):
                    pending += vars(base).values()
        else:
            pending += [kind, *x.children()] if issubclass(kind, nn.Module) else [kind]
