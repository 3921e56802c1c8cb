"""What a function can reach: its closure, the globals that it names, and what those hold."""

from __future__ import annotations

import gc
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from nestvmap.batching.number import Number
from nestvmap.batching.state import Pass

LIBRARIES = frozenset(("torch", "numpy", "nestvmap"))
_ATOMS = frozenset((int, float, bool, str, bytes, type(None)))
_CLOSED = (Tensor, Number, Pass, type, types.ModuleType, types.CodeType, types.FrameType)


def reachable(roots: Iterable[Any], closed: tuple[type, ...] = ()) -> Iterator[Any]:
    """Each object behind `roots`, once. What is of a `closed` type is given but not looked into."""
    pending, seen, closed = list(roots), {}, _CLOSED + closed
    while pending:
        x = pending.pop()
        kind = type(x)
        if kind in _ATOMS or id(x) in seen:
            continue
        seen[id(x)] = x
        yield x
        if issubclass(kind, closed):
            continue
        if kind is types.FunctionType:
            pending += (x.__closure__, x.__defaults__, *named_globals(x))
        else:
            pending += gc.get_referents(x)


def named_globals(f: types.FunctionType) -> list[Any]:
    """The globals that a function mentions. Those of `LIBRARIES` hold nothing of the user's."""
    scope = f.__globals__
    if str(scope.get("__name__")).partition(".")[0] in LIBRARIES:
        return []
    return [scope[name] for name in names(f.__code__) if name in scope]


def names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from names(constant)
