"""The arguments of a call: which are mapped, and each group of examples as packed columns."""

from __future__ import annotations

import functools
import itertools
import math
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.arithmetic import LIMIT
from nestvmap.batching.state import outlived
from nestvmap.batching.tensor import BatchedNested
from nestvmap.call import trees
from nestvmap.errors import NestvmapError, RaggedValueError
from nestvmap.nested import Jagged, Partition, from_nested, pack
from nestvmap.nested.partition import from_array

NUMBERS = {int: torch.int64, float: torch.float64}  # no bool, as `flag is True` must work
PACKABLE = {Tensor, torch.nn.Parameter}  # packing would lose any other subclass


class Mapped:
    """A mapped argument: a list, a `Jagged`, a nested tensor, or a dense tensor, batch first."""

    def __init__(self, value: Any, name: str, dim: int = 0) -> None:
        self.value, self.name = value, name
        self.dim = dim  # where the caller had the batch
        self.nested = isinstance(value, Tensor) and _torch.is_nested(value)
        self._jagged: Jagged | None = None
        self.ragged = self.nested or not isinstance(value, Tensor)
        self.count = value.size(0) if isinstance(value, Tensor) else len(value)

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
        return self.value.unbind()

    @property
    def batch(self) -> Any:
        if self.nested and self._jagged is None:
            if torch.compiler.is_dynamo_compiling():
                return from_nested(self.value)
            if _torch.unwrapped(self.value) is not self.value:
                raise nested_under_transform(f"`{self.name}`")
            with _torch.no_functorch():
                self._jagged = from_nested(self.value)
        return self._jagged if self.nested else self.value

    def writable(self, i: int) -> Any:
        """Example `i` as a view that autograd lets an op write to, which `unbind`'s are not.

        Only for that use: the backward of each such view costs as much as the whole batch.
        """
        return self.examples[i] if self.nested else self.value[i]


def nested_under_transform(what: str) -> NestvmapError:
    return NestvmapError(
        f"vmap: {what} is a torch.nested tensor that a torch.func transform is tracking, which "
        "torch does not support. Convert with nestvmap.jagged(nested) outside the transform."
    )


def parameter_names(f: Callable[..., Any]) -> Sequence[str]:
    function = getattr(f, "forward", f)
    code = getattr(function, "__code__", None)
    return code.co_varnames[hasattr(function, "__self__") : code.co_argcount] if code else ()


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


def _visit(value: Any, dim: Any, name: str, found: list[Mapped], lists: bool) -> trees.Build:
    if dim is None:
        return lambda values: value
    if isinstance(dim, int) and isinstance(
        value, (Tensor, Jagged, list) if lists else (Tensor, Jagged)
    ):
        if isinstance(value, Tensor) and not value.is_nested:
            if not -value.ndim <= dim < value.ndim:
                raise ValueError(
                    f"vmap: in_dim is {dim} for `{name}`, which has shape {tuple(value.shape)}. "
                    "Use None for an argument that all examples share."
                )
            value = value.movedim(dim, 0) if dim else value
        elif dim != 0:
            raise ValueError(
                f"vmap: in_dim is {dim} for `{name}`, but a ragged batch maps only over dim 0."
            )
        return trees.take(found, Mapped(value, name, dim))
    node = None if isinstance(value, list) and isinstance(dim, dict) else trees.open_node(value)
    if node is None and not isinstance(dim, int):
        raise trees.mismatch(dim, name, "in_dims")
    if node is None:
        raise ValueError(
            f"vmap: `{name}` is mapped, but a {type(value).__name__} is not a batch. Pass a list, "
            "a tensor or a Jagged, or use in_dim None for an argument that all examples share."
        )
    dims = trees.dims_for(node, dim, name, "in_dims")
    return trees.join(
        node,
        [
            _visit(x, d, f"{name}[{key!r}]", found, lists)
            for key, x, d in zip(node.keys, node.children, dims)
        ],
    )


def batch_size(mapped: Sequence[Mapped]) -> int:
    first = mapped[0]
    for other in mapped[1:]:
        if other.count != first.count:
            raise RaggedValueError(
                f"vmap: the batch sizes differ: `{first.name}` has {first.count} examples and "
                f"`{other.name}` has {other.count}."
            )
    if first.count == 0:
        raise RaggedValueError(
            f"vmap: `{first.name}` is empty. A batch needs at least one example, as the shapes of "
            "the results come from running the function."
        )
    return first.count


@dataclass
class Column:
    """One leaf of every example in a group."""

    batch: Tensor | Jagged
    items: Sequence[Any] | Mapped  # where it came from, indexed like the whole batch
    numbers: bool = False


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

    def take(self, places: Sequence[int]) -> Group:
        if isinstance(places, range):
            index: Any = slice(places.start, places.stop)
            indices = self.indices[index]
        else:
            index = from_array(array("q", places))
            indices = places if self.chosen is None else [self.chosen[i] for i in places]
        columns = [Column(c.batch[index], c.items, c.numbers) for c in self.columns]
        return Group(self.count, indices, columns, self.build)

    def sizes(self) -> list[list[Any]]:
        """Each ragged dim and each mapped number, by example."""
        ragged = [c.batch._dims for c in self.columns if isinstance(c.batch, Jagged)]
        found: list[Any] = [d for dims in ragged for d in dims if isinstance(d, Partition)]
        found += [c.batch for c in self.columns if c.numbers]
        return [x.tolist() for x in found]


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
    items: Sequence[Any], name: str, indices: Sequence[int] | None, columns: list[Column]
) -> trees.Build:
    """From a list of trees to a tree of columns."""
    first, kinds = items[0], set(map(type, items))
    if BatchedNested in kinds:
        raise outlived("tensor")
    if kinds <= PACKABLE and _form(first) is Tensor:
        source: Any = items if indices is None else dict(zip(indices, items))
        return trees.take(columns, Column(pack(items, name), source))
    forms: list[Hashable] = list(map(tuple if kinds == {dict} else _form, items))
    if len(set(forms)) > 1:
        raise Unlike(name, forms)
    if node := trees.open_node(first):
        rows = map(dict.values, items) if kinds == {dict} else map(_children, items)
        return trees.join(
            node,
            [
                _transpose(column, f"{name}[{key!r}]", indices, columns)
                for key, column in zip(node.keys, zip(*rows))
            ],
        )
    if forms[0] in NUMBERS and _differ(items):
        values = torch.tensor(items, dtype=NUMBERS[type(first)], device="cpu")
        return trees.take(columns, Column(values, items, numbers=True))
    return lambda values: first


def _differ(numbers: Sequence[Any]) -> bool:
    """0.0 is not -0.0. Dynamo has no `repr` for the symbols that it makes of changing numbers."""
    first = numbers[0]
    if any(x != first for x in numbers):
        return True
    return type(first) is float and first == 0 and len({math.copysign(1, x) for x in numbers}) > 1


def _children(item: Any) -> Sequence[Any]:
    node = trees.open_node(item)
    assert node is not None
    return node.children


def _form(item: Any) -> Any:
    kind = type(item)
    if kind in NUMBERS and (kind is not int or abs(item) < LIMIT):
        return kind
    if isinstance(item, Tensor):
        plain = kind in PACKABLE and item.layout == torch.strided and not item.is_nested
        return Tensor if plain else id(item)
    if node := trees.open_node(item):
        return node.form
    try:
        hash(item)
    except TypeError:
        return id(item)
    return kind, item
