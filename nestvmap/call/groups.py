"""A group: examples of one structure, as a packed column for each leaf."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.arithmetic import LIMIT
from nestvmap.batching.lists import BatchedList, Batches
from nestvmap.batching.narrowing import as_index, places_in
from nestvmap.batching.reasons import Divergence, LoopOnly, Reason
from nestvmap.batching.state import outlived
from nestvmap.batching.tensor import BatchedNested
from nestvmap.call.inputs import Mapped
from nestvmap.nested import Jagged, Partition, pack
from nestvmap.nested.packing import differing_axes
from nestvmap.python.state import edits, fields, objects, trees

NUMBERS = {int: torch.int64, float: torch.float64}  # no bool, as `flag is True` must work
DEEPEST = 32  # containers within one another. A longer chain is taken for links between examples.
PACKABLE = set(_torch.ORDINARY)  # packing would lose any other subclass


class Unpacked:
    """A large list of tensors. Each pass packs its own examples, and some are never packed."""

    def __init__(self, items: list[Tensor], name: str) -> None:
        self.items, self.name, self.axes = items, name, differing_axes(items, name)

    def __getitem__(self, index: Any) -> Tensor | Jagged:
        chosen = (
            self.items[index] if type(index) is slice else [self.items[i] for i in index.tolist()]
        )
        return pack(chosen, self.name, [axis + 1 for axis in self.axes])


@dataclass
class Column:
    """One leaf of every example in a group."""

    batch: Any  # a tensor with the batch first, a `Jagged`, or an `Unpacked`
    items: Sequence[Any] | Mapped  # where it came from, indexed like the whole batch
    numbers: bool = False

    @property
    def sample(self) -> Tensor:
        """A tensor with the column's type, dtype and device."""
        if type(self.batch) is Unpacked:
            return self.batch.items[0]
        return self.batch.values() if isinstance(self.batch, Jagged) else self.batch

    def requires_grad(self, indices: Sequence[int]) -> bool:
        """Whether the caller's own tensor does, for any of these examples."""
        if isinstance(self.items, Mapped):
            return self.items.value.requires_grad
        return not self.numbers and any(self.items[i].requires_grad for i in indices)

    def example_bytes(self) -> list[int]:
        batch, sample = self.batch, self.sample
        if type(batch) is Unpacked:
            itemsize = sample.element_size()
            return [n * itemsize for n in map(Tensor.numel, batch.items)]
        row = sample.shape[1:].numel() * sample.element_size()
        return (
            [n * row for n in batch._rows.tolist()]
            if isinstance(batch, Jagged)
            else [row] * len(batch)
        )

    @property
    def ragged_dims(self) -> int:
        return len(self.batch.axes if type(self.batch) is Unpacked else self.ragged_sizes())

    def ragged_sizes(self) -> list[list[Any]]:
        """Each ragged dim, or the mapped number, by example."""
        batch = self.batch
        if type(batch) is Unpacked:
            return [[x.shape[axis] for x in batch.items] for axis in batch.axes]
        if isinstance(batch, Jagged):
            return [d.tolist() for d in batch._dims if isinstance(d, Partition)]
        return [batch.tolist()] if self.numbers else []


@dataclass
class Group:
    """Examples with the same structure. `build` gives the mapped arguments from the columns."""

    count: int
    chosen: Sequence[int] | None  # None: the whole batch, whose size a graph must not depend on
    columns: list[Column]
    build: trees.Build
    reached: dict[str, Any]  # by name: the items' classes, and the objects that all examples get
    lists: Sequence[Sequence[Any]] = ()  # for each `BatchedList`, the examples' own

    @property
    def indices(self) -> Sequence[int]:
        return range(self.count) if self.chosen is None else self.chosen

    def take(self, indices: Sequence[int]) -> Group:
        """The examples with these rising numbers."""
        if len(indices) == len(self.indices) and not self.unpacked:
            return self
        index = as_index(places_in(self.indices, indices))
        columns = [Column(c.batch[index], c.items, c.numbers) for c in self.columns]
        return Group(self.count, indices, columns, self.build, self.reached, self.lists)

    @functools.cached_property
    def sizes(self) -> dict[int, tuple[Any, ...]]:
        """For each example, its ragged dims and mapped numbers."""
        return dict(zip(self.indices, zip(*[n for c in self.columns for n in c.ragged_sizes()])))

    @property
    def unpacked(self) -> bool:
        return any(type(column.batch) is Unpacked for column in self.columns)

    @property
    def nbytes(self) -> int:
        if self.unpacked:
            return sum(self.example_bytes.values())
        return sum(c.sample.numel() * c.sample.element_size() for c in self.columns)

    @functools.cached_property
    def example_bytes(self) -> dict[int, int]:
        columns = [[1] * len(self.indices), *(column.example_bytes() for column in self.columns)]
        return dict(zip(self.indices, map(sum, zip(*columns))))

    @functools.cached_property
    def ragged_dims(self) -> int:
        """The most that one argument has."""
        return max((column.ragged_dims for column in self.columns), default=0)


class Unlike(Exception):
    """The items of a list differ in structure, or in a leaf that is no tensor or number."""

    def __init__(self, name: str, forms: list[Hashable], reason: Reason) -> None:
        self.name, self.forms, self.reason = name, forms, reason


def make_group(
    mapped: Sequence[Mapped],
    indices: list[int] | None = None,
    maps_lists: Callable[[], bool] | None = None,
    packs: bool = True,
) -> Group:
    """The examples at `indices`, or all of them. Raises `Unlike` if they do not form a group.

    If `maps_lists()`, lists of different lengths do. Unless `packs`, all tensors stay `Unpacked`.
    """
    columns: list[Column] = []
    lists: list[Sequence[Any]] = []
    reached: dict[str, Any] = {}
    parts = []
    for argument in mapped:
        value = argument.value
        if isinstance(value, list):
            items = value if indices is None else [value[i] for i in indices]
            into = _Into(columns, indices, argument.ids, {}, lists, maps_lists, packs, reached)
            parts.append(_transpose(items, argument.name, into))
        else:
            if type(value) is BatchedNested:
                raise outlived("tensor")
            batch = argument.batch
            batch = batch if indices is None else batch[torch.tensor(indices, device="cpu")]
            parts.append(trees.take(columns, Column(batch, argument)))
    build = lambda values: [part(values) for part in parts]
    return Group(mapped[0].count, indices, columns, build, reached, lists)


class _Into(NamedTuple):
    """What taking one list apart has found so far."""

    columns: list[Column]
    indices: Sequence[int] | None
    items: Callable[[], set[int]]  # the ids of all the list's items
    opened: dict[int, Any]  # by id: the containers within them
    lists: list[Sequence[Any]]
    maps_lists: Callable[[], bool] | None
    packs: bool
    reached: dict[str, Any]


def _transpose(
    items: Sequence[Any],
    name: str,
    into: _Into,
    around: tuple[trees.Around, ...] | None = None,
    depth: int = 0,
) -> trees.Build:
    """From a list of trees to a tree of columns. `around` is None for the list's own items."""
    first, kinds, columns = items[0], set(map(type, items)), into.columns
    compiling, originals = torch.compiler.is_dynamo_compiling(), _by_number(items, into.indices)
    if BatchedNested in kinds:
        raise outlived("tensor")
    if kinds <= PACKABLE and _form(first) is Tensor:
        large = not torch.compiler.is_compiling() and first.numel() * len(items) > 2**19
        batch = Unpacked(list(items), name) if large or not into.packs else pack(items, name)
        return trees.take(columns, Column(batch, originals))
    if into.maps_lists is not None and _are_batches(items, kinds) and into.maps_lists():
        into.lists.append(items)
        return functools.partial(_own_list, originals)
    if around and (back := trees.refer_back(items, around)) is not None:
        return back
    may_hold = not (compiling or kinds <= trees.ATOMS)
    if may_hold and depth and len(items) > 1 and all(x is first for x in items):
        return _lent(name, originals, first, into)
    if may_hold and depth and (depth > DEEPEST or any(_is_known(x, into) for x in items)):
        raise Unlike(name, [], LoopOnly.LINK)
    opened = may_hold and _are_records(items, kinds, around)
    node, forms, rows = _open_all(items, kinds, trees.open_object if opened else trees.open_node)
    if len(set(forms)) > 1:
        leaves = node is None and len(kinds) == 1
        raise Unlike(name, forms, Divergence.VALUE if leaves else Divergence.STRUCTURE)
    if node is None:
        if forms[0] in NUMBERS and _differ(items):
            values = torch.tensor(items, dtype=NUMBERS[type(first)], device="cpu")
            return trees.take(columns, Column(values, items, numbers=True))
        return _lent(name, originals, first, into) if may_hold else lambda values: first
    if may_hold and depth and not isinstance(first, tuple):
        into.opened.update(zip(map(id, items), items))
    if may_hold and type(first) not in (dict, list, tuple):
        into.reached[f"the class of {name}"] = type(first)
    here = None if node.kind is None else trees.Around(items, [])
    inside = (around or ()) + (() if here is None else (here,))
    parts, lazy = [], False
    for key, column in zip(node.keys, zip(*rows)):
        before, known, field = len(columns), len(into.opened), node.name(name, key)
        try:
            parts.append(_transpose(column, field, into, inside, depth + 1))
        except Unlike as unlike:
            if compiling:
                raise
            del columns[before:]
            while len(into.opened) > known:
                into.opened.popitem()
            is_link = unlike.reason is LoopOnly.LINK or _leads_back(column, into)
            kind: Any = type(first)
            if is_link and fields.watching(kind) is None:
                raise Unlike(field, [], LoopOnly.LINK) from None
            if not (is_link or _can_wait(first, column, top=around is None)):
                raise
            parts.append(fields.lazily(field, _by_number(column, into.indices), is_link))
            lazy = True
    watched = lazy or (opened and fields.is_known_by_identity(type(first)))
    build = trees.join(fields.watch(node, type(first)) if watched else node, parts, here)
    return build if compiling else edits.standing_in(build, name, originals)


def _are_batches(items: Sequence[Any], kinds: set[type]) -> bool:
    """Whether only a `BatchedList` can stand for these."""
    if kinds == {Jagged}:
        return any(x is not items[0] for x in items) and any(map(len, items))
    return kinds <= {list, Batches} and (Batches in kinds or len(set(map(len, items))) > 1)


def _own_list(originals: Any, given: Any) -> BatchedList:
    made = BatchedList(given.run, [originals[i] for i in given.run.indices])
    given.originals[id(made)] = made, originals
    return made


def _lent(name: str, originals: Any, first: Any, into: _Into) -> trees.Build:
    into.reached[name] = first
    return lambda given: given.lend(name, originals) if type(given) is edits.Given else first


def _is_known(x: Any, into: _Into) -> bool:
    return id(x) in into.opened or (id(x) in into.items() and not isinstance(x, (tuple, Tensor)))


def _leads_back(column: Sequence[Any], into: _Into) -> bool:
    """Whether these values hold an example, or a container that has been taken apart."""
    pending, seen = list(column), {}
    while pending:
        if type(x := pending.pop()) not in trees.ATOMS and id(x) not in seen:
            if _is_known(x, into):
                return True
            seen[id(x)] = x
            pending += trees.children(x)
    return False


def _open_all(
    items: Sequence[Any], kinds: set[type], open_one: Callable[[Any], trees.Node | None]
) -> tuple[trees.Node | None, list[Hashable], Iterable[Iterable[Any]]]:
    """The first item's node, and the form and the children of every item."""
    node = open_one(items[0])
    if node is None and all(map(operator.is_, items, itertools.repeat(items[0]))):
        return None, [None], ()
    if node is None and (len(kinds) == 1 or kinds <= trees.ATOMS):
        return None, list(map(_form, items)), ()
    if kinds == {dict}:
        return node, list(map(tuple, items)), map(dict.values, items)
    if len(kinds) == 1 and open_one is trees.open_object and (stores := objects.dicts_of(items)):
        return node, list(map(tuple, stores)), map(dict.values, stores)
    nodes = list(map(open_one, items))
    forms = [_form(x) if own is None else own.form for x, own in zip(items, nodes)]
    return node, forms, (own.children for own in nodes if own is not None)


def _by_number(items: Sequence[Any], indices: Sequence[int] | None) -> Any:
    return items if indices is None else dict(zip(indices, items))


def _are_records(items: Sequence[Any], kinds: set[type], around: Any) -> bool:
    """Whether to take these objects apart. Any other keeps its identity."""
    first = items[0]
    if not all(map(objects.is_record, kinds)) or trees.open_node(first) is not None:
        return False
    return _has_columns(first) or (bool(around) and isinstance(first, Mapping))


def _has_columns(item: Any) -> bool:
    return any(_form(x) is Tensor for x in trees.leaves_of(item) if isinstance(x, Tensor))


def _can_wait(container: Any, column: Sequence[Any], top: bool) -> bool:
    """Whether a field that differs need not split the batch until it is read."""
    kind: Any = type(container)
    if fields.watching(kind) is None:
        return False
    if not (top and isinstance(container, dict)) and not _has_columns(container):
        return False  # the container can wait as a whole, and then keeps its exact type
    return set(map(type, column)) <= trees.ATOMS or not any(map(_has_columns, column))


def _differ(numbers: Sequence[Any]) -> bool:
    """0.0 is not -0.0. Dynamo has no `repr` for the symbols that it makes of changing numbers."""
    first = numbers[0]
    if any(x != first for x in numbers):
        return True
    return type(first) is float and first == 0 and len({math.copysign(1, x) for x in numbers}) > 1


def _form(item: Any) -> Any:
    kind = type(item)
    if kind in NUMBERS and (kind is not int or abs(item) < LIMIT):
        return kind
    if isinstance(item, Tensor):
        plain = kind in PACKABLE and item.layout == torch.strided and not item.is_nested
        return Tensor if plain else id(item)
    if kind in trees.ATOMS or torch.compiler.is_dynamo_compiling():
        return (kind, item) if kind.__hash__ is not None else id(item)
    return trees.likeness(item)
