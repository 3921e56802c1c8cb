"""Which names in a function's code need a shadow, and what a pass does when it loads one."""

from __future__ import annotations

import enum
import functools
import inspect
import itertools
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from types import CodeType, FrameType
from typing import Any

from nestvmap.python import bytecode
from nestvmap.python.bytecode import Flow, flow_of
from nestvmap.python.numbers import clues, guards, sites
from nestvmap.python.numbers.guards import ARGUMENTS, GUARDS, REFUSALS, is_strict
from nestvmap.python.numbers.shadows import Scope, look_up
from nestvmap.python.numbers.sites import takes_numbers
from nestvmap.python.numbers.twins import TWINS
from nestvmap.python.state.mentions import codes_in
from nestvmap.python.state.readers import package
from nestvmap.python.state.route import Route

_SURVEYS: dict[Any, Survey] = {}
_BY_ROUTE: weakref.WeakKeyDictionary[Route, Survey] = weakref.WeakKeyDictionary()
MOST_SURVEYS = 256
# A library's model can reach hundreds of modules, and runs code in a dozen.
MOST_SCOPES = 8
# Without the GIL, other threads would see a scope while it is being filled.
_MAY_SHADOW = getattr(sys, "_is_gil_enabled", lambda: True)


class Load(enum.Enum):
    """What it means that some code is loading a name that has a shadow."""

    OTHER = "nothing"
    CALL = "it will call a function that has a twin"
    HANDLER = "it may be about to swallow an error"
    BLIND = "it could tell a stand-in from a real number unseen"
    UNKNOWN = "it could tell any stand-in, in a way that cannot be followed"


class Callee:
    """The value of a shadow. The code that finds it goes straight on to call it or an attribute."""

    def __init__(self, find: Callable[[], Any]) -> None:
        self.find = find

    def __getattribute__(self, name: str) -> Callee:
        found = getattr(object.__getattribute__(self, "find")(), name)
        return Callee(lambda: found)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = object.__getattribute__(self, "find")()
        return (_twin_of(function) or function)(*args, **kwargs)


def _twin_of(function: Any) -> Any:
    twin = TWINS.get(id(function)) or GUARDS.get(id(function))
    return twin or (is_strict(function) and functools.partial(guards.on_real_numbers, function))


class Survey:
    """The shadows for the code that a function can reach.

    If that is in many modules, they get none until a pass that is watched has run code of theirs.
    """

    def __init__(self, functions: Sequence[tuple[CodeType, Scope]], large: Set[str]) -> None:
        """Of the `large` packages, there are more functions than these."""
        self._functions, self._large, self._kinds = functions, large, set[type]()
        self.shadows: dict[int, tuple[Scope, dict[str, Callee]]] = {}  # by the id of the scope
        self.refused = False  # `len` and `item` give real numbers, as it computes a lot with them
        self.exact = False  # all its numbers are real, as it could tell
        self.known: dict[tuple[int, int], tuple[CodeType, Scope]] = {}  # by their ids
        self._waiting: dict[int, list[tuple[CodeType, Scope]]] = defaultdict(list)
        self._loads: dict[tuple[int, int], tuple[Load, str, CodeType]] = {}
        for code, scope in {(id(code), id(s)): (code, s) for code, s in functions}.values():
            if takes_numbers(scope):
                self._waiting[id(scope)] += [(each, scope) for each in codes_in(code)]
        self._home = next(iter(self._waiting), None)
        self.watches = len(self._waiting) > MOST_SCOPES or bool(large)
        self.lends = not self.watches  # `len` and the like have shadows, which cost some time
        self.learn_all(None if self.lends else 1)

    def learn_all(self, most: int | None = None) -> None:
        for codes in list(self._waiting.values())[:most]:
            self.learn(*codes[0])

    def learn(self, code: CodeType, scope: Scope) -> bool:
        """Take in this code and the rest of its module. Returns whether it is new."""
        if (id(code), id(scope)) in self.known or not takes_numbers(scope):
            return False
        for each, _ in [*self._waiting.pop(id(scope), ()), (code, scope)]:
            self.known[id(each), id(scope)] = each, scope
            self._shadow(each, scope)
        vars(self).pop("compares", None)
        return True

    def expect(self, kinds: Set[type]) -> None:
        """The mapped items are of these classes, whose code the function does not reach itself."""
        new, self._kinds = kinds - self._kinds, self._kinds | kinds
        callables = types.FunctionType, types.MethodType, functools.partial
        for kind in new:
            self.watches |= kind in callables or takes_numbers({"__name__": kind.__module__})

    def lend(self) -> None:
        self.lends = True
        for code, scope in list(self.known.values()):
            self._shadow(code, scope)

    def _shadow(self, code: CodeType, scope: Scope) -> None:
        names, handled = code.co_names, _handled(code, scope)
        if id(scope) == self._home and (handled is None or clues.probes_a_number(code)):
            self.exact = True
        for name in names:
            x = look_up(scope, name)
            watched = x is not None and (handled is None or name in handled)
            wanted = self._wants(x) and not (id(x) in GUARDS and clues.asks_in_vain(code, name))
            if watched or wanted or self._within(x, names):
                self._add(scope, name)
        for name in sys.modules.keys() & {*code.co_varnames, *code.co_freevars, *code.co_cellvars}:
            for attribute in self._within(module := sys.modules[name], names):  # a local import
                self._add(vars(module), attribute)

    def _wants(self, x: Any) -> bool:
        return id(x) in GUARDS or is_strict(x) or (self.lends and id(x) in TWINS)

    def _within(self, x: Any, names: Iterable[str]) -> list[str]:
        """Those of these names that have a twin in `x`, if it is a module."""
        is_module = type(x) is types.ModuleType
        return [name for name in names if self._wants(vars(x).get(name))] if is_module else []

    def _add(self, scope: Scope, name: str) -> None:
        if not _MAY_SHADOW():
            self.exact = True
            return
        entries = self.shadows.get(id(scope), (scope, {}))[1]
        if name not in entries:  # another thread may be reading the old tables
            callee = Callee(functools.partial(look_up, scope, name))
            self.shadows = self.shadows | {id(scope): (scope, entries | {name: callee})}

    def load(self, frame: FrameType, name: str) -> Load:
        """What it means that a frame looks this name up."""
        key = id(frame.f_code), frame.f_lasti
        if (found := self._loads.get(key)) is None:
            # Working it out may look names up in that frame's scope, but from our own frames.
            found = self._loads[key] = (*_load(frame, name), frame.f_code)
        return found[0] if found[1] in (name, None) else Load.OTHER

    @functools.cached_property
    def compares(self) -> bool:
        """Whether it may use `is`."""
        codes = (code for code, _ in list(self.known.values()))
        return bool(self._waiting or self._large) or any(map(clues.may_compare, codes))

    @functools.cached_property
    def compares_objects(self) -> bool:
        """Whether it may use `is` on an item and some other object."""
        return any(itertools.starmap(clues.compares_objects, self._own_code()))

    @functools.cached_property
    def compares_bools(self) -> bool:
        return any(clues.compares_bools(code) for code, _ in self._own_code())

    def _own_code(self) -> Iterator[tuple[CodeType, Scope]]:
        """That of no large library, as those use `is` on their options and their own objects."""
        for code, scope in self._functions:
            if id(scope) == self._home or package(scope.get("__name__")) not in self._large:
                yield from ((each, scope) for each in codes_in(code))


def _load(frame: FrameType, name: str) -> tuple[Load, Any]:
    code, scope = frame.f_code, frame.f_globals
    if not takes_numbers(scope):
        return Load.OTHER, None
    flow = flow_of(code)
    if not flow.known:
        return Load.UNKNOWN if id(look_up(scope, name)) in GUARDS else Load.BLIND, name
    if (handled := _handled(code, scope)) is None:
        return Load.BLIND, name
    i = flow.at(frame)
    kind, name = flow.steps[i][:2]
    if kind not in ("LOAD_GLOBAL", *bytecode.ATTRIBUTES):
        return Load.OTHER, None
    if gets_twin(flow, i, frame):
        return Load.CALL, name
    if look_up(scope, name) is type and sites.passes_on(flow, i, frame):
        return Load.UNKNOWN, name
    return Load.HANDLER if name in handled else Load.OTHER, name


def gets_twin(flow: Flow, i: int, frame: FrameType) -> bool:
    """Whether step `i` is part of an expression that is only called, and that has a twin."""
    for call in flow.calls:
        path, given = flow.callee(call), flow.arguments(call)
        mapped = len(given) > 1 and given[0] == {i} and flow.value(path, frame) is map
        path = bytecode.Path(i) if mapped else path
        if path is None or i not in (steps := {path.root, *path.attributes}):
            continue
        function = flow.value(path, frame)
        if not _twin_of(function) or any(flow.users[j] - steps - {call} for j in steps):
            return False
        if id(function) in ARGUMENTS:
            return len(given) - mapped == ARGUMENTS[id(function)]
        return id(function) not in TWINS or not _feeds_range(flow, call)
    return False


def _feeds_range(flow: Flow, i: int) -> bool:
    """`range(len(x))` splits the batch whatever `len` gives."""
    paths = [flow.callee(user) for user in flow.users[i]]
    return bool(paths) and all(p and flow.steps[p.root].value == "range" for p in paths)


def _handled(code: CodeType, scope: Scope) -> set[str] | None:
    """The globals that code loads before it swallows the refusal of a stand-in.

    None if it is blind: it could tell a per-example number from a real one, and load no name.
    """
    if not bytecode.is_listed(code) or clues.compares_sizes(code) or clues.has_bare_except(code):
        return None
    if code.co_name == "__exit__" or "suppress" in code.co_names:
        named = {name for name in code.co_names if _may_catch(look_up(scope, name), False)}
        if named:
            return named if code.co_name == "__exit__" else None
    found = set()
    for name, *attributes in clues.caught(code):
        if name is None:
            return None
        x = look_up(scope, name)
        for attribute in attributes:
            x = inspect.getattr_static(x, attribute, None)
        if _may_catch(x, True):
            found.add(name)
    return found


def _may_catch(x: Any, if_unknown: bool) -> bool:
    if type(x) is tuple:
        return any(_may_catch(part, if_unknown) for part in x[:16])
    if not issubclass(type(x), type):
        return if_unknown
    return issubclass(x, (TypeError, ValueError)) or any(x in error.__mro__ for error in REFUSALS)


def survey_of(route: Route) -> Survey:
    """Routes share a survey if they have the same code, as their data may change in each call."""
    if (survey := _BY_ROUTE.get(route)) is None:
        key = frozenset((id(code), id(scope)) for code, scope in route.functions)
        if (survey := _SURVEYS.get(key)) is None:
            if len(_SURVEYS) >= MOST_SURVEYS:
                _SURVEYS.clear()
            survey = _SURVEYS[key] = Survey(route.functions, route.large_packages)
        _BY_ROUTE[route] = survey
    return survey
