"""Notices when a branch or a trip changes a variable or an object of the function around it.

All examples would see that change, and not only those that took the branch.
"""

from __future__ import annotations

import collections
import functools
import gc
import operator
import types
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from nestvmap.batching.number import Number
from nestvmap.python.state.reach import reachable

MOST_ITEMS = 64  # of a larger container, only the length is compared
_CONTAINERS = list, dict, set, collections.deque
_CLOSED = Tensor, Number, nn.Module, type, types.ModuleType


class Closures:
    def __init__(self, functions: Iterable[Any], carried: Iterable[Any]) -> None:
        """Changes to the `carried` objects are merged, and so do not count."""
        self._before: list[tuple[Any, Any, list[Any]]] = []
        pending, seen = list(functions), set(map(id, carried))
        for x in pending:
            kind = type(x)
            if id(x) in seen or issubclass(kind, _CLOSED):
                continue
            seen.add(id(x))
            if kind is types.FunctionType:
                pending += *(x.__closure__ or ()), *(x.__defaults__ or ())
            elif kind is functools.partial:
                pending += x.func, *x.args, *x.keywords.values()
            elif kind in (types.MethodType, types.BuiltinMethodType):
                pending.append(x.__self__)
            elif kind is types.CellType or issubclass(kind, _CONTAINERS):
                self._before.append((x, x, held := _held(x)))
                pending += [y for y in held if kind is types.CellType or type(y) in _CONTAINERS]
            elif kind.__dictoffset__:
                self._before.append((x, vars(x), _held(vars(x))))

    def changed(self, call: Any) -> bool:
        """What is older than the `call` does not count either: that is a side effect like any."""
        changed = {id(x) for x, holder, held in self._before if not _same(_held(holder), held)}
        return bool(changed and changed - set(map(id, reachable([call]))))


def _held(x: Any) -> list[Any]:
    large = type(x) is not types.CellType and len(x) > MOST_ITEMS
    return [None] * len(x) if large else gc.get_referents(x)


def _same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
