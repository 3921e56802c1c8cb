"""What goes into and comes out of a branch or a loop: any tree of containers and objects.

Branches run one after another on the user's own objects, and may change them, as a step changes a
key-value cache. So a snapshot is taken before and after each, and the snapshots are then merged.
"""

from __future__ import annotations

import collections
import copy
import enum
import functools
import random
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _autograd, _torch
from nestvmap.batching import narrowing
from nestvmap.batching.arithmetic import LIMIT
from nestvmap.batching.lists import BatchedList, is_made_outside
from nestvmap.batching.memory import alias, policy
from nestvmap.batching.number import Number
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Rerun
from nestvmap.batching.size import make_number
from nestvmap.batching.state import Fact
from nestvmap.batching.tensor import BatchedNested, from_batch, to_batch
from nestvmap.control.inner import Inner, in_order
from nestvmap.interpreter.run import Run

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_CONTAINERS = tuple, list, dict, set, collections.deque
_OBJECTS = object, types.SimpleNamespace
_STAND_INS = Tensor, Number, BatchedList
_CLOSED = (*_STAND_INS, torch.nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType)


@dataclass(eq=False)
class Node:
    """A container or an object, with the entries that it had."""

    holder: Any
    entries: dict[tuple[bool, Any], Any] = field(default_factory=dict)  # by (is attribute, key)


@dataclass(eq=False)
class Share:
    """Some examples' values from an inner pass, put aside."""

    batch: Any
    is_number: bool
    memory: Any = None  # which says what else it may alias
    row_major: bool = False


def _find_slots(kind: type) -> tuple[str, ...] | None:
    """The attributes that are outside `__dict__`. None if an object of this type is a leaf."""
    maker = next(
        base
        for base in kind.__mro__
        if type(vars(base).get("__new__")) is types.BuiltinFunctionType
    )
    # Any other class that is written in C has state that no attribute shows.
    if issubclass(kind, _CLOSED) or not (issubclass(kind, _CONTAINERS) or maker in _OBJECTS):
        return None
    # The standard library's slots belong to values that never change, such as a path.
    own = [b for b in kind.__mro__ if b.__module__.partition(".")[0] not in sys.stdlib_module_names]
    members = [vars(base).items() for base in own if "__slots__" in vars(base)]
    names = [n for items in members for n, x in items if type(x) is types.MemberDescriptorType]
    return tuple(names) if names or kind.__dictoffset__ or issubclass(kind, _CONTAINERS) else None


_slots: Callable[[type], tuple[str, ...] | None] = functools.lru_cache(maxsize=256)(_find_slots)


def _entries(x: Any) -> dict[tuple[bool, Any], Any] | None:
    if (slots := _slots(type(x))) is None:
        return None
    found: dict[tuple[bool, Any], Any] = {}
    if isinstance(x, set):
        found = {(False, item): None for item in x}
    elif isinstance(x, _CONTAINERS):
        items = x.items() if isinstance(x, dict) else enumerate(x)
        found = {(False, key): value for key, value in items}
    found |= {(True, name): getattr(x, name) for name in slots if hasattr(x, name)}
    return found | {(True, name): value for name, value in getattr(x, "__dict__", {}).items()}


def _may_change(leaf: Any) -> bool:
    """Whether a step could change this in a way that no snapshot shows, as for a NumPy array."""
    kind = type(leaf)
    hidden = hasattr(kind, "__next__") or issubclass(kind, random.Random)
    return hidden or (kind.__hash__ is None and hasattr(kind, "__setitem__"))


def snapshot(x: Any, leaf: Callable[[Any], Any] = lambda x: x, seen: Any = None) -> Any:
    seen = {} if seen is None else seen
    if id(x) not in seen:
        if (entries := _entries(x)) is None:
            seen[id(x)] = leaf(x)
        else:
            node = seen[id(x)] = Node(x)
            node.entries = {key: snapshot(value, leaf, seen) for key, value in entries.items()}
    return seen[id(x)]


def restore(node: Any, seen: set[int] | None = None) -> Any:
    """Give the objects back the entries that they had."""
    seen = set() if seen is None else seen
    if type(node) is not Node:
        return node
    if id(node) not in seen:
        seen.add(id(node))
        entries = {key: restore(value, seen) for key, value in node.entries.items()}
        if not isinstance(node.holder, tuple):
            _fill(node.holder, entries)
    return node.holder


def _fill(x: Any, entries: dict[tuple[bool, Any], Any]) -> None:
    items = {key: value for (is_attribute, key), value in entries.items() if not is_attribute}
    attributes = {key: value for (is_attribute, key), value in entries.items() if is_attribute}
    if isinstance(x, (list, collections.deque)):
        x.clear()
        x.extend(items.values())
    elif isinstance(x, set):
        x.clear()
        x.update(items)
    elif isinstance(x, dict):
        if list(x) != list(items):
            x.clear()
        for key, value in items.items():
            x[key] = value
    for name in _slots(type(x)) or ():
        if name in attributes:
            object.__setattr__(x, name, attributes.pop(name))
        elif hasattr(x, name):
            object.__delattr__(x, name)
    if hasattr(x, "__dict__"):
        vars(x).clear()
        vars(x).update(attributes)


@dataclass
class Part:
    """How things stood for some examples of the outer pass when they were done."""

    places: Tensor
    tree: Any
    written: dict[int, tuple[BatchedNested, Share]] = field(default_factory=dict)


def put_aside(inner: Inner, tree: Any, places: Sequence[int]) -> Part:
    """A snapshot for the examples at these places of an inner pass."""
    index = None if len(places) == inner.count else narrowing.as_index(places)
    outer_of = {id(y): x for x, y in inner.lifted.values()}

    def share(x: BatchedNested) -> Share:
        x = alias.latest(inner, x)
        with _autograd.where_made(x.packed):
            batch = to_batch(x) if index is None else narrowing.take(to_batch(x), index)
        return Share(batch, False, inner.outer_memories.get(x.memory, x.memory), x.row_major)

    def leaf(x: Any) -> Any:
        if isinstance(x, Number):
            return Share(x.values[... if index is None else index], True) if x.run is inner else x
        if isinstance(x, Tensor) and type(x) is not BatchedNested:
            x = alias.latest(inner, x)
            if type(x) is not BatchedNested and policy.is_new(inner.ledger.token, x):
                policy.adopt(inner.outer.ledger.token, x)
        elif type(x) is BatchedList:
            if not is_made_outside(x, inner):
                inner.spoil(Rerun(LoopOnly.INNER_RESULTS))
        elif _may_change(x):
            inner.spoil(Rerun(LoopOnly.CARRY, type(x).__name__))
        if type(x) is not BatchedNested or x.run is not inner:
            return x
        return outer_of[id(x)] if id(x) in outer_of else share(x)

    owners = inner.owners if index is None else inner.owners[index]
    return Part(owners, snapshot(tree, leaf), {id(x): (x, share(y)) for x, y in inner.written()})


def let_go(part: Part, later: Part) -> None:
    """Swap the containers that a loop has replaced since for empty ones.

    Merging would copy them anyway, and until then every narrowing would cut their tensors.
    """
    in_use = {id(node.holder) for node in nodes(later.tree, set())}
    for node in nodes(part.tree, set()):
        if id(node.holder) in in_use:
            continue
        if isinstance(node.holder, tuple):
            node.holder = _like(node.holder, [0] * len(node.holder))
        elif (empty := copy.copy(node.holder)) is not node.holder:
            _fill(empty, dict.fromkeys(node.entries))
            node.holder = empty


def nodes(x: Any, seen: set[int]) -> Iterator[Node]:
    if type(x) is Node and id(x) not in seen:
        seen.add(id(x))
        yield x
        for value in x.entries.values():
            yield from nodes(value, seen)


def _like(holder: tuple[Any, ...], items: list[Any]) -> Any:
    return getattr(holder, "_make", type(holder))(items)


def form(x: Any, ordered: bool = True, seen: dict[int, int] | None = None) -> Hashable:
    """Equal for snapshots that can be merged. Without `ordered`, dicts may differ in order."""
    seen = {} if seen is None else seen
    if type(x) is Node:
        if id(x) in seen and not isinstance(x.holder, tuple):
            return "the same object again", ordered and seen[id(x)]
        seen[id(x)] = len(seen)
        kind: Any = tuple if type(x.holder) is torch.Size else type(x.holder)
        parts = [(key, form(value, ordered, seen)) for key, value in x.entries.items()]
        return kind, tuple(parts) if ordered and issubclass(kind, dict) else frozenset(parts)
    if type(x) is Share:
        if x.is_number:
            return next(kind for kind, dtype in _DTYPES.items() if dtype == x.batch.dtype)
        return len(x.batch.shape) - 1, x.batch.dtype, x.batch.device
    if isinstance(x, Tensor):
        return x.ndim, x.dtype, x.device
    if isinstance(x, Number) or (type(x) in _DTYPES and abs(x) < LIMIT):
        return x.__class__
    return (type(x), x) if isinstance(x, Hashable) and type(x) is not BatchedList else id(x)


def sketch(x: Any, depth: int = 3) -> str:
    """A snapshot's form, for a message."""
    if type(x) is Node:
        parts = [
            ("" if isinstance(x.holder, (tuple, list)) else f"{key}=") + sketch(value, depth - 1)
            for (_, key), value in (x.entries.items() if depth else ())
        ]
        return f"{type(x.holder).__name__}({', '.join(parts) if depth else '...'})"
    found: Any = form(x)
    if isinstance(x, (Tensor, Share)) and isinstance(found, tuple):
        return f"a {found[0]}-dim {found[1]} tensor"
    return found.__name__ if isinstance(found, type) else repr(x)


def write_back(run: Run, parts: Sequence[Part]) -> list[tuple[Tensor, Tensor]]:
    """The outer tensors that inner passes wrote to, each with its new value for all examples."""
    targets = {key: x for part in parts for key, (x, _) in part.written.items()}
    merger = _Merger(run, parts, aliases=False)
    for x in targets.values():
        alias.memory_of(run, x).is_merged = True
    return [
        (x, merger.merge([part.written[key][1] if key in part.written else x for part in parts]))
        for key, x in targets.items()
    ]


def merge(run: Run, parts: Sequence[Part]) -> Any:
    """One tree for all examples of `run`, from snapshots of one form."""
    return _Merger(run, parts, aliases=True).merge([part.tree for part in parts])


class _Merger:
    def __init__(self, run: Run, parts: Sequence[Part], aliases: bool) -> None:
        self.run, self.places, self.aliases = run, [part.places for part in parts], aliases
        self.done: dict[tuple[int, ...], Any] = {}
        self.made_from: dict[int, BatchedNested] = {}  # by the id of a share

    def merge(self, values: list[Any]) -> Any:
        key, first = tuple(map(id, values)), values[0]
        if key in self.done:
            return self.done[key]
        if type(first) is Node:
            return self._merge_nodes(key, values)
        if type(first) is not Share and all(_same(x, first) for x in values):
            return first
        with _torch.lasting():
            order = torch.cat(self.places)
        merged: Any
        if first.is_number if type(first) is Share else not isinstance(first, Tensor):
            merged = make_number(
                self.run, in_order(list(map(self._numbers, values, self.places)), order)
            )
        else:
            merged = self._merge_tensors(values, order)
        self.done[key] = merged
        return merged

    def _merge_nodes(self, key: tuple[int, ...], nodes: list[Node]) -> Any:
        holder = nodes[0].holder
        if not isinstance(holder, tuple):
            one = all(node.holder is holder for node in nodes)
            holder = self.done[key] = holder if one else copy.copy(holder)
        entries = {k: self.merge([node.entries[k] for node in nodes]) for k in nodes[0].entries}
        if isinstance(holder, tuple):
            return _like(holder, list(entries.values()))
        _fill(holder, entries)
        return holder

    def _numbers(self, x: Any, places: Tensor) -> Tensor:
        if type(x) is Share:
            return x.batch
        if isinstance(x, Number):
            return self.run.own(x).values[places]
        return torch.full(places.shape, x, dtype=_DTYPES[type(x)], device="cpu")

    def _merge_tensors(self, values: list[Any], order: Tensor) -> BatchedNested:
        run = self.run
        values = [x if type(x) is Share else run.own(x) for x in values]
        with torch.enable_grad():  # what was recorded before a `no_grad` block keeps its history
            batches = list(map(_batch, values, self.places))
            merged = from_batch(run, in_order(batches, order))
        if merged.packed.requires_grad and not all(batch.requires_grad for batch in batches):
            run.note(Fact.UNEVEN)
        merged.row_major = all(
            x.row_major if type(x) in (Share, BatchedNested) else x.is_contiguous() for x in values
        )
        alias.memory_of(run, merged).is_merged = True
        for x in values if self.aliases else ():
            if type(x) is Share:
                other = self.made_from.setdefault(id(x), merged)  # a branch returned it twice
                memories = [] if other is merged else [alias.memory_of(run, other)]
                memories += [] if x.memory is None else [x.memory]
            else:
                passes = run.lineage() if isinstance(run, Inner) else [run]
                memories = [alias.memory_of(each, x) for each in passes]
            for memory in memories:
                alias.memory_of(run, merged).entangle(memory)
        return merged


def _same(a: Any, b: Any) -> bool:
    if a is b or isinstance(a, (Tensor, Number, Share)) or isinstance(b, (Tensor, Number, Share)):
        return a is b
    return type(a) not in _DTYPES or repr(a) == repr(b)  # other leaves are equal, by their form


def _batch(x: Any, places: Tensor) -> Any:
    if type(x) is Share:
        return x.batch
    if type(x) is BatchedNested:
        return narrowing.take(to_batch(x), places)
    return x.expand(len(places), *x.shape)
