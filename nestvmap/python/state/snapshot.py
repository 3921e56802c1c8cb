"""How everything that a function can reach stands, and what has changed since."""

from __future__ import annotations

import bisect
import collections
import contextlib
import ctypes
import functools
import gc
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from operator import attrgetter, iadd, is_
from typing import Any, NamedTuple

from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.memory.storages import Storages
from nestvmap.python.state import mentions, readers, swaps
from nestvmap.python.state.reach import ANY_GENERATOR, Table, Walk
from nestvmap.python.state.readers import MISSING, Stamp
from nestvmap.python.state.route import Route, Step

MOST_ROUTES = 4  # for one function, which may be given several models


class Change(NamedTuple):
    name: str  # as the user's code has it
    holder: Any
    old: Any
    new: Any
    put: Callable[[Any], Any] | None  # gives the place a value; None if nothing can
    stamp: Stamp | None = None  # of a change to state that no reference shows
    key: Any = None  # of an entry in a dict
    is_attribute: bool = False

    @property
    def label(self) -> str:
        return self.name if " " in self.name else f"`{self.name}`"


class Snapshot:
    def __init__(
        self,
        roots: dict[str, Any],
        names: frozenset[str] = frozenset(),
        shallow: frozenset[str] = frozenset(),
    ) -> None:
        """`roots` has each under its name. `names` are mentioned by code that they do not reach.

        It goes only a short way into the code of the `shallow` packages.
        """
        self._roots, self._names, self._shallow = roots, names, shallow
        self.added: list[Snapshot] = []  # by `watch`
        self.retake()

    def retake(self) -> None:
        self._overlooked: set[tuple[int, str]] = set()
        with _torch.no_torch_function():
            self.route, self._found = _follow(self._roots, self._names, self._shallow)
            self._stamps = self._take_stamps()
        self.note_swaps()

    def note_swaps(self) -> None:
        """Call if only some functions' code has been swapped, or each comparison is slow."""
        self._shown = gc.get_referents(*self.route.pick_shown(self._found))

    def _take_stamps(self) -> list[list[Any]]:
        found = self._found
        return [list(map(stamp.take, pick(found))) for stamp, pick in self.route.picks.items()]

    def watch(self, name: str, x: Any) -> None:
        """Add something that the function has come by in another way."""
        if readers.layout_of(type(x)) is readers.INERT or any(x is y for y in self._roots.values()):
            return
        more = Snapshot({name: x}, self.route.names)
        if not set(more.route.own_codes) <= set(self.route.own_codes):  # which may use all roots
            more = Snapshot({**self._roots, name: x}, self._names)
        self.added.append(more)

    def objects(self) -> list[Any]:
        return functools.reduce(iadd, [each._found for each in self.added], self._found[:])

    def of_classes(self, wanted: Callable[[type], bool]) -> list[Any]:
        """Those of `objects` whose class is wanted, without a look at the others."""
        groups = ((each, each.route.places.items()) for each in (self, *self.added))
        return [x for each, kinds in groups for k, at in kinds if wanted(k) for x in each.at(at)]

    def beneath(self) -> list[Any]:
        """What the large containers hold that were not looked into, a few levels deep."""
        level, found = self.at(self.route.large), []
        for _ in range(3):
            found += (level := gc.get_referents(*level))
            level = [x for x in level if type(x) in (list, dict, tuple)]
        return found

    def at(self, places: Sequence[int]) -> list[Any]:
        return [self._found[place] for place in places]

    def holders(self, ids: set[int]) -> list[tuple[readers.Reader, Any]]:
        """Whatever refers to an object with one of these ids, and the reader that has found it."""
        found, steps, pairs = self._found, self.route.steps, []
        for place in [i for i, x in enumerate(found) if id(x) in ids and i >= steps[0].start]:
            step = steps[bisect.bisect(steps, place, key=attrgetter("start")) - 1]
            holder = bisect.bisect(list(accumulate(step.counts)), place - step.start)
            pairs.append((step.reader, found[step.places[holder]]))
        return pairs

    def tensors(self) -> Storages:
        found = Storages()
        with _torch.no_torch_function():
            for each in (self, *self.added):
                for t in each.at(each.route.stamped.get(readers.VERSION, ())):
                    found.add(t)
        return found

    def rewinds(self) -> list[Callable[[], Any]]:
        """For each of Python's and NumPy's generators, what puts it back to where it is now."""
        take, restore = readers.DRAWS
        generators = self.at(self.route.stamped.get(readers.DRAWS, ()))
        return [functools.partial(restore, x, take(x)) for x in generators if restore]

    @contextlib.contextmanager
    def overlooking(self) -> Iterator[None]:
        """What is set up meanwhile is no change, until the snapshot is taken again."""
        before = {(id(change.holder), change.name) for change in self.changes()}
        yield
        self._overlooked |= {(id(c.holder), c.name) for c in self.changes()} - before

    def changes(self) -> list[Change]:
        """Every place that has another object or state, even an equal one."""
        with _torch.no_torch_function():
            found = [change for each in (self, *self.added) for change in each._changes()]
        found = [c for c in found if (id(c.holder), c.name) not in self._overlooked]
        if found and threading.active_count() > 1:  # then another thread has made those
            found = [c for c in found if c.is_attribute or not self._is_only_read(c)]
        return found

    def _is_only_read(self, change: Change) -> bool:
        route = self.route
        alone = any(self._found[place] is change.holder for place in route.named_once)
        return alone and type(change.holder) in (list, dict) and not route.may_write(change.name)

    def _changes(self) -> Iterator[Change]:
        route, found = self.route, self._found
        if route.too_large:
            yield Change(route.too_large, None, None, self, lambda _: None)
        same = _addresses(gc.get_referents(*route.pick_shown(found))) == _addresses(self._shown)
        for step in route.unshown if same else route.steps:
            reader, _, pick, names, _, lengths, kinds, start = step
            old, (now, new) = found[start : start + len(kinds)], reader(pick(found), names)
            if now != lengths or not all(map(is_, old, new)):
                yield from self._differences(step, old, new)
        for place, kind in () if same else route.classes:
            if type(x := found[place]) is not kind:
                put: Any = functools.partial(object.__setattr__, x, "__class__")
                yield Change(f"the class of {route.labels[place]}", x, kind, type(x), put, key="")
        for place, key in () if same else route.new_entries(found):
            yield _attribute(route.tables[place], found[place], key, MISSING)
        for stamp, olds, news in zip(route.picks, self._stamps, self._take_stamps()):
            for place, old, new in zip(route.stamped[stamp], olds, news) if olds != news else ():
                name = (
                    "torch's grad mode or dtype"
                    if stamp is readers.SETTINGS
                    else route.labels[place]
                )
                if old != new and (name is not ANY_GENERATOR or threading.active_count() == 1):
                    put = stamp.restore and functools.partial(stamp.restore, found[place])
                    yield Change(name, found[place], old, new, put, stamp)

    def _differences(self, step: Step, old: list[Any], new: list[Any]) -> Iterator[Change]:
        reader, start = step.reader, 0
        if reader is readers.LOOK_UP:
            for place, key, a, b in zip(step.places, step.names, old, new):
                if a is not b:
                    yield _attribute(self.route.tables[place], self._found[place], key, a)
            return
        for place, count in zip(step.places, step.counts):
            holder, name = self._found[place], self.route.labels[place]
            before, now = old[start : (start := start + count)], list(reader.read(holder))
            if len(before) == len(now) and all(map(is_, before, now)):
                continue
            if getattr(reader, "base", None) is dict:
                yield from _entries(name, holder, before, now)
            else:
                yield Change(
                    name,
                    holder,
                    before,
                    now,
                    reader.write and functools.partial(reader.write, holder),
                )

    def undo(self, changes: Sequence[Change]) -> list[Change]:
        """Take back what this thread may have done. Returns those that cannot be."""
        alone, lasting = threading.active_count() == 1, []
        with _torch.no_torch_function():
            for change in sorted(reversed(changes), key=lambda c: c.key is None):  # then the order
                if not (alone or self._may_be_ours(change)):
                    continue
                if change.put is None:
                    lasting.append(change)
                else:
                    change.put(change.old)
        return lasting

    def _may_be_ours(self, change: Change) -> bool:
        """Another thread's update is told by an attribute to which no reachable code assigns."""
        if change.stamp is not None:
            return change.stamp is not readers.VERSION
        is_attribute = change.is_attribute or change.name in _torch.MODULE_TABLES
        if not is_attribute or change.old is MISSING or issubclass(type(change.new), Tensor):
            return True
        routes = [each.route for each in (self, *self.added)]
        if any("setattr" in code.co_names for route in routes for code in route.own_codes):
            return True
        return any(change.key in mentions.assigned(c) for route in routes for c in route.codes)


def _addresses(objects: list[Any]) -> bytes:
    """Equal for lists of the very same objects. `==` on those could run the user's code."""
    packed = tuple(objects)
    return ctypes.string_at(id(packed) + tuple.__basicsize__, len(packed) * tuple.__itemsize__)


def _attribute(table: Table, own: dict[str, Any], key: str, old: Any) -> Change:
    def put(value: Any) -> None:
        if table.kind is None:
            readers.put(own, key, value)
        elif value is not MISSING:  # Python caches what it finds in a class
            type.__setattr__(table.kind, key, value)
        elif key in own:
            type.__delattr__(table.kind, key)

    name = f"{table.owner}.{key}" if table.owner else key
    return Change(name, own, old, dict.get(own, key, MISSING), put, None, key, True)


def _entries(name: str, table: Any, before: list[Any], now: list[Any]) -> Iterator[Change]:
    """Keys are not hashed again, as one may be a per-example number."""
    identity = lambda key: key if type(key) in (str, int) else (id(key),)
    old = {identity(key): (key, value) for key, value in zip(before[::2], before[1::2])}
    new = {identity(key): (key, value) for key, value in zip(now[::2], now[1::2])}
    for known, (key, _) in (old | new).items():
        a, b = (side.get(known, (key, MISSING))[1] for side in (old, new))
        if a is not b:
            yield Change(name, table, a, b, functools.partial(readers.put, table, key), key=key)


@functools.lru_cache(maxsize=256)
def _routes(*key: Any) -> collections.deque[Route]:
    return collections.deque(maxlen=MOST_ROUTES)


def _follow(
    roots: dict[str, Any], names: frozenset[str], shallow: frozenset[str]
) -> tuple[Route, list[Any]]:
    given = list(roots.values())
    first: Any = given[0].__func__ if type(given[0]) is types.MethodType else given[0]
    kind: Any = swaps.code_of(first) if type(first) is types.FunctionType else type(first)
    routes = _routes(kind, names, shallow, *roots)
    for route in list(routes):
        if (found := route.follow(given)) is not None:
            return route, found
    walk = Walk(roots, names, shallow)
    route = Route(walk, len(given))
    found = route.take_from(walk)
    routes.appendleft(route)
    return route, found
