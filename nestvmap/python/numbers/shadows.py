"""Three ways to make a name mean a twin for as long as some thread's pass needs it.

The first two answer only that thread, and only where the name is being called. So `int` is still a
type in `isinstance(n, int)`, and other threads and Dynamo find what they always do.
"""

from __future__ import annotations

import math
import sys
import threading
import types
import weakref
from typing import Any

from nestvmap.batching.number import PYTHON
from nestvmap.python.numbers.twins import MATH, TWINS

_LOCK = threading.RLock()
_KNOWN: weakref.WeakValueDictionary[Any, Shadow] = weakref.WeakValueDictionary()


class Shadow:
    """Between `add` and `remove`, `name` in `scope` gives the twin of `function`."""

    def __init__(self, scope: dict[str, Any], name: str, function: Any) -> None:
        self.scope, self.name, self.function = scope, name, function
        self.passes = 0

    @classmethod
    def of(cls, scope: dict[str, Any], name: str, function: Any) -> Shadow:
        with _LOCK:
            return _KNOWN.setdefault((cls, id(scope), name, function), cls(scope, name, function))

    def add(self) -> None:
        with _LOCK:
            self.passes += 1
            if self.passes == 1:
                self._show()

    def remove(self) -> None:
        with _LOCK:
            self.passes -= 1
            if not self.passes:
                self._hide()

    def _show(self) -> None:
        raise NotImplementedError

    def _hide(self) -> None:
        raise NotImplementedError


class _Key(str):
    """A name in a module's globals that equals its spelling only at a call site of the pass."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        lender = PYTHON.lender
        return lender is not None and lender.calls_at(sys._getframe(1)) == other


class Builtin(Shadow):
    """For `len(x)`. Python looks in the globals first."""

    def _show(self) -> None:
        self._key = _Key(self.name)
        if self.name not in self.scope:
            self.scope[self._key] = TWINS[id(self.function)]

    def _hide(self) -> None:
        self.scope.pop(self._key, None)


class _Math(types.ModuleType):
    def __getattribute__(self, name: str) -> Any:
        found, lender = types.ModuleType.__getattribute__(self, name), PYTHON.lender
        if lender is not None and name in MATH and lender.calls_at(sys._getframe(1)) == name:
            return TWINS.get(id(found), found)
        return found


class Attribute(Shadow):
    """For `math.sqrt(n)`. One serves all of the module's functions."""

    def _show(self) -> None:
        math.__class__ = _Math

    def _hide(self) -> None:
        math.__class__ = types.ModuleType


class Imported(Shadow):
    """For `sqrt(n)` after `from math import sqrt`. For other threads the twin acts as `sqrt`."""

    def _show(self) -> None:
        if self.scope.get(self.name) is self.function:
            self.scope[self.name] = TWINS[id(self.function)]

    def _hide(self) -> None:
        if self.scope.get(self.name) is TWINS[id(self.function)]:
            self.scope[self.name] = self.function


MATH_MODULE = Attribute(vars(math), "math", None)
