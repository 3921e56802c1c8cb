"""Entries in a module's globals that only one thread finds, and only at the places that it picks.

So `int` is still a type in `isinstance(n, int)`, and other threads and Dynamo find what they always
do. A look-up compares the name with a `Key` first, and the key asks the thread.
"""

from __future__ import annotations

import builtins
import collections
import functools
import operator
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

Scope = dict[str, Any]
NEVER = frozenset[str]().__contains__


class _Thread(threading.local):
    finds: Callable[[str], bool] = NEVER  # is called from the frame that looks the name up


HERE = _Thread()
_LOCK = threading.RLock()


class Key(str):
    """With `NEVER`, comparing one runs no Python code, and so lets no other thread in."""

    here = HERE
    __hash__ = str.__hash__
    __eq__ = property(operator.attrgetter("here.finds"))  # type: ignore[assignment]


_key = functools.cache(Key)


def look_up(scope: Scope, name: str) -> Any:
    return scope.get(name, vars(builtins).get(name))


class Shadow:
    """The entries that the running passes have added to one scope."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.users = scope, set[object]()
        self.entries: dict[str, Any] = {}

    def add(self, user: object, entries: dict[str, Any]) -> None:
        self.users.add(user)
        if not entries.keys() <= self.entries.keys():
            self.entries |= entries
            self._rewrite(self.entries)

    def remove(self, user: object) -> None:
        if self.users == {user}:
            self._rewrite({})
            del _SHADOWS[id(self.scope)]
        self.users.discard(user)

    def _rewrite(self, entries: dict[str, Any]) -> None:
        """Fill the scope afresh, in one call of C code that no thread or signal can interrupt.

        A key must come before the real name. And CPython stops caching the look-ups in a dict that
        has ever had such a key, until it is cleared.
        """
        scope, real = self.scope, Scope()
        steps = [
            *[partial(dict.pop, scope, _key(name), None) for name in self.entries],
            partial(real.update, dict.items(scope)),
            partial(dict.clear, scope),
            partial(dict.update, scope, {_key(name): x for name, x in entries.items()}),
            partial(dict.update, scope, real),
        ]
        finds = HERE.finds
        try:
            HERE.finds = NEVER
            collections.deque(map(operator.call, steps), 0)
        finally:
            HERE.finds = finds


_SHADOWS: dict[int, Shadow] = {}  # by the id of the scope


def add(user: object, wanted: Iterable[tuple[Scope, dict[str, Any]]]) -> None:
    """Put these entries into their scopes, until `remove(user)`."""
    with _LOCK:
        for scope, entries in wanted:
            _SHADOWS.setdefault(id(scope), Shadow(scope)).add(user, entries)


def remove(user: object) -> None:
    with _LOCK:
        for shadow in [shadow for shadow in _SHADOWS.values() if user in shadow.users]:
            shadow.remove(user)
