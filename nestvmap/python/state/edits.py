"""Changes that the function makes to an example's own containers and objects.

In a pass it has a stand-in for each. What a stand-in holds in the end is a result like any other:
it is taken apart by example, and goes into the caller's objects when the call is done.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nestvmap._compat import _autograd
from nestvmap.batching.lists import BatchedList, rows_in
from nestvmap.batching.memory import alias, policy
from nestvmap.batching.number import Number
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, to_batch
from nestvmap.python.state import fields, objects, readers, trees

_SEQUENCES = list, collections.deque


class StandIn(NamedTuple):
    name: str
    made: Any
    originals: Any  # by the number of an example
    before: tuple[Sequence[Any], Sequence[Any]]


class Given(list[Any]):
    """The leaves for a group's `build` in one pass, and a note of what it makes around them."""

    def __init__(self, leaves: Sequence[Any], run: Pass) -> None:
        super().__init__(leaves)
        self.run = run
        self.stand_ins: list[StandIn] = []
        self.originals: dict[int, tuple[Any, Any]] = {}  # by id: a value, and each example's own

    def lend(self, name: str, originals: Any) -> Any:
        """The first example's own object, which stands for equal ones unless it is changed."""
        x = originals[self.run.indices[0] if self.run.indices else 0]
        self.run.watch(name, x)
        self.originals[id(x)] = x, originals
        return x

    def changed(self) -> list[StandIn]:
        return [x for x in self.stand_ins if not _same(x.before, _contents(x.made))]

    def own(self, x: Any, index: int) -> Any:
        """What an example has in the loop where the pass has `x`."""
        return self.originals[id(x)][1][index] if id(x) in self.originals else x


def standing_in(build: trees.Build, name: str, originals: Any) -> trees.Build:
    def noted(given: Sequence[Any]) -> Any:
        made = build(given)
        if type(given) is Given:
            given.originals[id(made)] = made, originals
            if not isinstance(made, tuple):
                given.stand_ins.append(StandIn(name, made, originals, _contents(made)))
        return made

    return noted


def _contents(x: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    if issubclass(type(x), _SEQUENCES):
        return (), list(x)
    if issubclass(type(x), dict) or (node := trees.open_node(x)) is None:
        return objects.state(x)
    return (node.form,), list(node.children)


def _same(before: Any, now: Any) -> bool:
    if before[0] != now[0] or len(before[1]) != len(now[1]):
        return False
    return all(map(operator.is_, before[1], now[1])) or all(
        a is b or (type(a) is fields.Field and a.value is b) for a, b in zip(before[1], now[1])
    )


class Edit(NamedTuple):
    target: Any
    keys: Sequence[Any]
    values: Sequence[Any]

    def make(self) -> None:
        if issubclass(type(self.target), _SEQUENCES):
            readers.refill(self.target, self.values)
        else:
            objects.fill(objects.clear(self.target), self.keys, self.values)


class Unbatchable(Exception):
    """Only the loop can change the item of this name."""


def collect(given: Given, old: Callable[[], Sequence[Any]]) -> list[tuple[int, Edit]]:
    """Each example's number with an edit. `old()` has the objects from before the pass."""
    found: list[tuple[int, Edit]] = []
    if not (changed := given.changed()):
        return found
    unbinder, indices = _Unbinder(given, set(map(id, old()))), given.run.indices
    for name, made, originals, _ in changed:
        targets = [originals[i] for i in indices]
        registered = not issubclass(type(made), (dict, *_SEQUENCES)) and trees.open_node(made)
        if registered or not unbinder.old.isdisjoint(map(id, targets)):
            raise Unbatchable(name)
        keys, values = _contents(made)
        rows = unbinder.rows(values, name, keys)
        found += [(i, Edit(x, keys, row)) for i, x, row in zip(indices, targets, rows)]
    return found


class _Unbinder:
    def __init__(self, given: Given, old: set[int]) -> None:
        self.run, self.given, self.old = given.run, given, old
        self._done: dict[int, tuple[Any, Sequence[Any] | None]] = {}

    def rows(self, values: Sequence[Any], name: str, keys: Sequence[Any]) -> list[list[Any]]:
        if not all(type(key) is objects.Attribute or self._is_shared(key) for key in keys):
            raise Unbatchable(name)
        columns = [self._column(x, name) for x in values]
        return [[column[place] for column in columns] for place in range(self.run.count)]

    def _is_shared(self, x: Any) -> bool:
        kind = type(x)
        if issubclass(kind, tuple):
            return all(map(self._is_shared, tuple.__iter__(x)))
        inert = readers.layout_of(kind) is readers.INERT and not issubclass(kind, (Tensor, Number))
        return inert or (id(x) in self.old and id(x) not in self.given.originals)

    def _column(self, x: Any, name: str) -> Sequence[Any]:
        if id(x) not in self._done:
            self._done[id(x)] = x, None
            self._done[id(x)] = x, self._unbind(x, name)
        if (column := self._done[id(x)][1]) is None:  # it holds itself
            raise Unbatchable(name)
        return column

    def _unbind(self, x: Any, name: str) -> Sequence[Any]:
        run, kind = self.run, type(x)
        if id(x) in self.given.originals:
            return [self.given.own(x, i) for i in run.indices]
        if kind is BatchedList:
            return rows_in(run, x)
        if kind is fields.Field:
            return [x.values[i] for i in run.indices]
        if issubclass(kind, Number):
            return x.values.tolist()
        if issubclass(kind, Tensor):
            return self._views(x, name) or self._tensors(alias.latest(run, x), name)
        if self._is_shared(x):
            return [x] * run.count
        if kind is torch.Size:
            return list(map(kind, self.rows(x, name, ())))
        node = trees.open_node(x) or (objects.can_open(x.__class__) and trees.open_object(x))
        if node:
            return list(map(node.make, self.rows(node.children, name, node.keys)))
        if run.count > 1 and not run.plain:
            raise Unbatchable(name)
        return [x]

    def _views(self, x: Any, name: str) -> list[Tensor]:
        """A view of an input is taken again of each example's own."""
        link = x.link if type(x) is BatchedNested and x.memory and x.memory.is_input else None
        if link is None or link.call is None:
            return []
        own = lambda place: lambda operand: self._column(operand, name)[place]
        return [link.take_plain(own(place)) for place in range(self.run.count)]

    def _tensors(self, x: Any, name: str) -> Sequence[Tensor]:
        run = self.run
        buffer = x.packed if type(x) is BatchedNested else x
        made_here = run.count > 1 and (buffer is not x or policy.is_new(run.ledger.token, x))
        if made_here and (type(buffer) is not Tensor or (buffer.requires_grad and buffer.is_leaf)):
            raise Unbatchable(name)  # each example has a leaf of its own
        if type(x) is BatchedNested:
            with _autograd.where_made(x.packed):
                own = x.memory is None and 0 not in x.packed.stride()
                examples = to_batch(x if own else x.like(x.packed.clone())).unbind()
                return _autograd.writable(examples)
        run.ledger.shared.add(x)
        return [x.clone() if made_here else x for _ in range(run.count)]
