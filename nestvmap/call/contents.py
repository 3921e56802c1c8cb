"""What the function's modules hold, so that a change to it is seen although nothing is assigned.

`self.cache[key] = t`, `del self.flag` and a new hook all pass `Module.__setattr__` by. So the
containers are copied beforehand. The search is shallow, as it runs in every call.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from nestvmap.python.state.reach import LIBRARIES, named_globals

MISSING: Any = object()
WHOLE: Any = object()  # in place of a key, for a container that has none
TABLES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, dict))
MOST_STEPS = 200  # in the search for modules
MOST_ITEMS = 256  # of a larger container, only the length is watched
DEEPEST = 3  # containers and objects within one another, in a module

_CONTAINERS = dict, list, set, collections.deque
_NOT_MODELS = (sys.stdlib_module_names - {"types"}) | LIBRARIES
_STOCK = frozenset(vars(nn.Module()))
_NOT_STATE = Tensor, nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType
_hooks_of = operator.itemgetter(*sorted(name for name in TABLES if "hook" in name))


class Change(NamedTuple):
    holder: Any
    name: Any
    old: Any
    new: Any

    def undo(self) -> None:
        holder, name, old, _ = self
        if name is WHOLE:
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(old)
        elif old is MISSING:
            holder.pop(name, None)
        else:
            holder[name] = old


def differences(table: dict[Any, Any], before: dict[Any, Any]) -> list[Change]:
    """Keys are not hashed again, as one may be a per-example number."""
    now = {identity(key): (key, value) for key, value in table.items()}
    found = [
        Change(table, key, old, now.pop(identity(key), (key, MISSING))[1])
        for key, old in before.items()
    ]
    found += [Change(table, key, MISSING, new) for key, new in now.values()]
    return [change for change in found if change.old is not change.new]


def identity(key: Any) -> Any:
    return key if type(key) is str else id(key)


class Contents:
    def __init__(self, roots: Sequence[Any]) -> None:
        self._small: list[Any] = []
        self._large: list[tuple[Any, int]] = []
        self._hooks: list[Any] = []
        self._seen: set[int] = set()
        pending = _modules_near(roots)
        while pending:
            own = vars(pending.pop())
            if id(own) in self._seen or not own.keys() >= TABLES:
                continue
            self._seen.add(id(own))
            self._small.append(own)
            self._hooks += _hooks_of(own)
            if isinstance(children := own["_modules"], dict):  # TorchScript's is not
                self._small.append(children)
                pending += [child for child in children.values() if child is not None]
            for name in own.keys() - _STOCK:
                if _has_state(type(own[name])):
                    self._add(own[name], DEEPEST)
        self._copies: list[Any] = [dict(x) if isinstance(x, dict) else list(x) for x in self._small]
        self._held = gc.get_referents(*self._small)
        self._hook_counts = list(map(len, self._hooks))
        self._hook_keys = set(itertools.chain(*filter(None, self._hooks)))

    def _add(self, x: Any, depth: int) -> None:
        if not isinstance(x, (tuple, *_CONTAINERS)):
            x = vars(x)
        if id(x) in self._seen:
            return
        self._seen.add(id(x))
        if len(x) > MOST_ITEMS:
            return self._large.append((x, len(x)))
        if not isinstance(x, tuple):
            self._small.append(x)
        for part in () if depth == 1 else x.values() if isinstance(x, dict) else x:
            if _has_state(type(part)):
                self._add(part, depth - 1)

    def changes(self) -> list[Change]:
        """Those that can be undone."""
        held = gc.get_referents(*self._small)
        if len(held) == len(self._held) and all(map(operator.is_, held, self._held)):
            return []
        found = []
        for x, before in zip(self._small, self._copies):
            if isinstance(before, dict):
                found += differences(x, before)
            elif len(x) != len(before) or not all(map(operator.is_, x, before)):
                found.append(Change(x, WHOLE, before, list(x)))
        return found

    def resized(self) -> bool:
        """Whether a hook has come or gone, or a large container has another length."""
        hooks_differ = list(map(len, self._hooks)) != self._hook_counts
        return hooks_differ or any(len(x) != length for x, length in self._large)

    @contextlib.contextmanager
    def overlooking(self, module: nn.Module) -> Iterator[None]:
        """New hooks, and this module's new attributes, count as having been there all along."""
        own, before = vars(module), dict(vars(module))
        counts, keys = list(map(len, self._hooks)), set(itertools.chain(*self._hooks))
        yield
        added = map(operator.sub, map(len, self._hooks), counts)
        self._hook_counts = list(map(operator.add, self._hook_counts, added))
        self._hook_keys |= set(itertools.chain(*self._hooks)) - keys
        for x, copy in zip(self._small, self._copies):
            if x is own:
                copy.update((k, v) for k, v in own.items() if before.get(k, MISSING) is not v)

    def remove_new_hooks(self) -> None:
        """A hook that is gone was meant to go."""
        for table in self._hooks:
            for key in table.keys() - self._hook_keys:
                del table[key]


def _is_stateful(kind: type) -> bool:
    """Loggers, queues and the like have state too, but it is not the model's."""
    if issubclass(kind, (tuple, *_CONTAINERS)):
        return True
    package = str(kind.__module__).partition(".")[0]
    return bool(kind.__dictoffset__) and not (
        issubclass(kind, _NOT_STATE) or package in _NOT_MODELS
    )


_has_state: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(_is_stateful)


def _modules_near(roots: Sequence[Any]) -> list[nn.Module]:
    """The modules that are a few steps from these, nearest first."""
    found, pending, seen = [], list(roots), set()
    for x in itertools.islice(pending, MOST_STEPS):
        kind = type(x)
        if id(x) in seen:
            continue
        seen.add(id(x))
        if issubclass(kind, nn.Module):
            found.append(x)
        elif kind is types.FunctionType:
            pending += gc.get_referents(*x.__closure__ or ())
            pending += *(x.__defaults__ or ()), *named_globals(x)
        elif kind is types.MethodType:
            pending += x.__self__, x.__func__
        elif kind is functools.partial:
            pending += x.func, *x.args, *x.keywords.values()
        elif _has_state(kind):
            held = x if issubclass(kind, (tuple, *_CONTAINERS)) else vars(x)
            if len(held) <= MOST_STEPS // 4:
                pending += held.values() if isinstance(held, dict) else held
    return found
