"""The arguments of a call: which are mapped, and each group of examples as packed columns."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _autograd, _torch
from nestvmap.batching.arithmetic import LIMIT
from nestvmap.batching.narrowing import as_index, places_in
from nestvmap.batching.state import outlived
from nestvmap.batching.tensor import BatchedNested
from nestvmap.call import fields, objects, trees
from nestvmap.errors import NestvmapError, RaggedValueError
from nestvmap.nested import Jagged, Partition, from_nested, pack
from nestvmap.nested.packing import differing_axes

NUMBERS = {int: torch.int64, float: torch.float64}  # no bool, as `flag is True` must work
PACKABLE = set(_torch.ORDINARY)  # packing would lose any other subclass


class Mapped:
    """A mapped argument: a list, a `Jagged`, a nested tensor, or a dense tensor, batch first."""

    def __init__(self, value: Any, name: str, dim: int = 0) -> None:
        self.value, self.name = value, name
        self.dim = dim  # where the caller had the batch
        self.in_tuple: str | None = None  # the name of a tuple that holds it
        self.nested = isinstance(value, Tensor) and _torch.is_nested(value)
        self._jagged: Jagged | None = None
        if isinstance(value, Jagged):
            value._check()
        self.ragged = self.nested or not isinstance(value, Tensor)
        self.count = len(value) if isinstance(value, list) else value.size(0)

    @functools.cached_property
    def examples(self) -> Sequence[Any]:
        """The caller's own objects, or views of the caller's memory."""
        if isinstance(self.value, list):
            return self.value
        if self.nested and self.value.layout == torch.jagged:
            values, axis = self.value.values(), _torch.nested_ragged_dim(self.value) - 1
            edges = self.value.offsets().tolist()
            if self.value.lengths() is None and (edges[0] or edges[-1] != values.shape[axis]):
                # Torch's `unbind` refuses offsets that do not cover the buffer.
                return [values.narrow(axis, a, b - a) for a, b in itertools.pairwise(edges)]
        examples = self.value.unbind()
        if examples and not self.nested:
            _autograd.allow_writes(examples)
        return examples

    @property
    def batch(self) -> Any:
        if self.nested and self._jagged is None:
            if torch.compiler.is_dynamo_compiling():
                return from_nested(self.value)
            if _torch.unwrapped(self.value) is not self.value:
                raise nested_under_transform(f"`{self.name}`")
            with _torch.no_functorch():
                self._jagged = from_nested(self.value)
        if isinstance(self.value, Jagged) and not torch.compiler.is_dynamo_compiling():
            # Autograd saves the very object, whose `data` the caller could replace before backward.
            packed = self.value.values()
            return self.value._with(packed[:] if packed.requires_grad else packed)
        return self._jagged if self.nested else self.value


def nested_under_transform(what: str) -> NestvmapError:
    return NestvmapError(
        f"vmap: {what} is a torch.nested tensor that a torch.func transform is tracking, which "
        "torch does not support. Convert with nestvmap.jagged(nested) outside the transform."
    )


def parameter_names(f: Callable[..., Any]) -> Sequence[str]:
    function = getattr(f, "forward", f)
    code = getattr(function, "__code__", None)
    return code.co_varnames[hasattr(function, "__self__") : code.co_argcount] if code else ()


def is_method_of(f: Any, kind: type) -> bool:
    """Whether `f` was defined in this class or a base, and a decorator has taken its place."""
    owner, _, name = f.__qualname__.rpartition(".")
    return any(c.__qualname__ == owner and vars(c).get(name, f) is not f for c in kind.__mro__)


def find_mapped(
    names: Sequence[str], in_dims: Any, args: tuple[Any, ...], lists: bool = True
) -> tuple[list[Mapped], trees.Build]:
    """The mapped arguments, and how to rebuild `args` around their replacements."""
    if isinstance(in_dims, (tuple, list)):
        if len(in_dims) != len(args):
            raise ValueError(
                f"vmap: in_dims has {len(in_dims)} entries, but the function was called with "
                f"{len(args)} positional arguments. Keyword arguments are never mapped."
            )
    else:
        in_dims = [in_dims] * len(args)
    found: list[Mapped] = []
    parts = [
        _visit(arg, in_dims[i], names[i] if i < len(names) else f"args[{i}]", found, lists)
        for i, arg in enumerate(args)
    ]
    if not found:
        raise ValueError("vmap: no argument is mapped. Pass a batch as a positional argument.")
    return found, lambda values: [part(values) for part in parts]


def _visit(
    value: Any, dim: Any, name: str, found: list[Mapped], lists: bool, in_object: bool = False
) -> trees.Build:
    if dim is None:
        return lambda values: value
    if isinstance(dim, int) and isinstance(value, trees.BATCHES if lists else (Tensor, Jagged)):
        if isinstance(value, Tensor) and not value.is_nested:
            if not -value.ndim <= dim < value.ndim:
                raise _no_such_dim(dim, name, value.shape)
            value = value.movedim(dim, 0) if dim else value
        elif dim != 0:
            raise ValueError(
                f"vmap: in_dim is {dim} for `{name}`, but a ragged batch maps only over dim 0."
            )
        return trees.take(found, Mapped(value, name, dim))
    if isinstance(dim, int) and trees.batch_dims(value):
        return _visit_batched_container(value, dim, name, found, lists)
    node = None if isinstance(value, list) and isinstance(dim, dict) else trees.open_node(value)
    kind = type(value)
    if node is None and (isinstance(value, Mapping) or objects.has_fields(kind)):
        node = trees.open_object(value) if objects.can_open(kind) else None
    if node is None and not isinstance(dim, int):
        raise trees.mismatch(dim, name, "in_dims")
    if node is None and in_object:
        return lambda values: value
    if node is None:
        batch = f"list({name})" if isinstance(value, Iterator) else "a list of examples"
        raise ValueError(
            f"vmap: `{name}` is mapped, but a {kind.__name__} is not a batch. Pass {batch}, "
            "a tensor or a Jagged, or use in_dim None for an argument that all examples share."
        )
    dims, first = trees.dims_for(node, dim, name, "in_dims"), len(found)
    parts = [
        _visit(x, d, node.name(name, key), found, lists, in_object or node.kind is not None)
        for key, x, d in zip(node.keys, node.children, dims)
    ]
    if kind is tuple and lists:
        for argument in found[first:]:
            argument.in_tuple = name
    return trees.join(node, parts)


def _no_such_dim(dim: int, name: str, shape: Sequence[int]) -> ValueError:
    return ValueError(
        f"vmap: in_dim is {dim} for `{name}`, which has shape {tuple(shape)}. "
        "Use None for an argument that all examples share."
    )


def _visit_batched_container(
    value: Any, dim: int, name: str, found: list[Mapped], lists: bool
) -> trees.Build:
    """A container with batch dims of its own is mapped over those, whatever it holds."""
    sizes = list(value.batch_size)
    if not -len(sizes) <= dim < len(sizes):
        raise _no_such_dim(dim, name, sizes)
    dim %= len(sizes)
    node = None if trees.is_stack(value) else trees.open_node(value)
    if node is None or not all(
        isinstance(x, Tensor) or (trees.tensors(x) and not trees.is_stack(x)) for x in node.children
    ):
        return trees.take(found, Mapped(list(value.unbind(dim)), name))
    pairs = zip(node.keys, node.children)
    build = trees.join(node, [_visit(x, dim, node.name(name, k), found, lists) for k, x in pairs])

    def example(values: Sequence[Any]) -> Any:
        made = build(values)  # which has guessed its batch dims from the shapes
        made.batch_size = torch.Size(sizes[:dim] + sizes[dim + 1 :])
        return made

    return example


def advice(mapped: Sequence[Mapped]) -> str:
    """For an error: what to pass, if an argument looks like examples in the wrong container."""
    for argument in mapped:
        name, value = argument.in_tuple, argument.value
        if name is not None and isinstance(value, Tensor) and not argument.nested:
            return (
                f" `{name}` is a tuple, so each of its items is a batch of its own. If they are "
                f"the examples, pass list({name})."
            )
        first = value[0] if isinstance(value, list) and value else None
        if isinstance(first, list) or hasattr(first, "__array_interface__"):
            return (
                f" Each item of `{argument.name}` reaches the function as a "
                f"{type(first).__name__}. For tensors, pass nestvmap.jagged({argument.name})."
            )
    return ""


def batch_size(mapped: Sequence[Mapped]) -> int:
    first = mapped[0]
    for other in mapped[1:]:
        if other.count != first.count:
            raise RaggedValueError(
                f"vmap: the batch sizes differ: `{first.name}` has {first.count} examples and "
                f"`{other.name}` has {other.count}.{advice(mapped)}"
            )
    if first.count == 0:
        raise RaggedValueError(
            f"vmap: `{first.name}` is empty. A batch needs at least one example, as the shapes of "
            "the results come from running the function."
        )
    return first.count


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

    @property
    def indices(self) -> Sequence[int]:
        return range(self.count) if self.chosen is None else self.chosen

    def take(self, indices: Sequence[int]) -> Group:
        """The examples with these rising numbers."""
        if len(indices) == len(self.indices) and not self._unpacked:
            return self
        index = as_index(places_in(self.indices, indices))
        columns = [Column(c.batch[index], c.items, c.numbers) for c in self.columns]
        return Group(self.count, indices, columns, self.build)

    @functools.cached_property
    def sizes(self) -> dict[int, tuple[Any, ...]]:
        """For each example, its ragged dims and mapped numbers."""
        return dict(zip(self.indices, zip(*[n for c in self.columns for n in c.ragged_sizes()])))

    @property
    def _unpacked(self) -> bool:
        return any(type(column.batch) is Unpacked for column in self.columns)

    @property
    def nbytes(self) -> int:
        if self._unpacked:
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

    def __init__(self, name: str, forms: list[Hashable]) -> None:
        self.name, self.forms = name, forms


def make_group(mapped: Sequence[Mapped], indices: list[int] | None = None) -> Group:
    """The examples at `indices`, or all of them. Raises `Unlike` if they do not form a group."""
    columns: list[Column] = []
    parts = []
    for argument in mapped:
        value = argument.value
        if isinstance(value, list):
            items = value if indices is None else [value[i] for i in indices]
            parts.append(_transpose(items, argument.name, indices, columns))
        else:
            if type(value) is BatchedNested:
                raise outlived("tensor")
            batch = argument.batch
            batch = batch if indices is None else batch[torch.tensor(indices, device="cpu")]
            parts.append(trees.take(columns, Column(batch, argument)))
    return Group(mapped[0].count, indices, columns, lambda values: [part(values) for part in parts])


def _transpose(
    items: Sequence[Any],
    name: str,
    indices: Sequence[int] | None,
    columns: list[Column],
    around: tuple[trees.Around, ...] | None = None,
) -> trees.Build:
    """From a list of trees to a tree of columns. `around` is None for the list's own items."""
    first, kinds = items[0], set(map(type, items))
    compiling = torch.compiler.is_dynamo_compiling()
    if BatchedNested in kinds:
        raise outlived("tensor")
    if kinds <= PACKABLE and _form(first) is Tensor:
        large = not torch.compiler.is_compiling() and first.numel() * len(items) > 2**19
        batch = Unpacked(list(items), name) if large else pack(items, name)
        return trees.take(columns, Column(batch, _by_number(items, indices)))
    if around and (back := trees.refer_back(items, around)) is not None:
        return back
    if kinds == {dict}:
        forms: list[Hashable] = list(map(tuple, items))
        nodes, rows = [trees.open_node(first)], map(dict.values, items)
    elif kinds <= trees.ATOMS:
        forms, nodes = list(map(_form, items)), [None]
    else:
        opened = not compiling and _are_records(items, kinds, around)
        nodes = list(map(trees.open_object if opened else trees.open_node, items))
        forms = [_form(x) if node is None else node.form for x, node in zip(items, nodes)]
        rows = (node.children for node in nodes)  # type: ignore[assignment, union-attr]
    if len(set(forms)) > 1:
        raise Unlike(name, forms)
    if (node := nodes[0]) is None:
        if forms[0] in NUMBERS and _differ(items):
            values = torch.tensor(items, dtype=NUMBERS[type(first)], device="cpu")
            return trees.take(columns, Column(values, items, numbers=True))
        return lambda values: first
    here = None if node.kind is None else trees.Around(items, [])
    inside = (around or ()) + (() if here is None else (here,))
    parts, lazy = [], False
    for key, column in zip(node.keys, zip(*rows)):
        before, field = len(columns), node.name(name, key)
        try:
            parts.append(_transpose(column, field, indices, columns, inside))
        except Unlike:
            if compiling or not _can_wait(first, column, top=around is None):
                raise
            del columns[before:]
            parts.append(fields.lazily(field, _by_number(column, indices)))
            lazy = True
    build = trees.join(fields.watch(node, type(first)) if lazy else node, parts, here)
    return fields.protect(build, name) if here is not None and not around else build


def _by_number(items: Sequence[Any], indices: Sequence[int] | None) -> Any:
    return items if indices is None else dict(zip(indices, items))


def _are_records(items: Sequence[Any], kinds: set[type], around: Any) -> bool:
    """Whether to take these objects apart. Any other keeps its identity."""
    first = items[0]
    if not all(map(objects.is_record, kinds)) or trees.open_node(first) is not None:
        return False
    if around is not None and len(items) > 1 and all(x is first for x in items):
        return False
    if any(first is outer.originals[0] for outer in around or ()):
        return False
    return _has_columns(first) or (bool(around) and isinstance(first, Mapping))


def _has_columns(item: Any) -> bool:
    return any(_form(x) is Tensor for x in trees.tensors(item))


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
    try:
        hash(item)
    except TypeError:
        return id(item)
    return kind, item
