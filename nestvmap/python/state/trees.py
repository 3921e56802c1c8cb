"""Taking arguments and results apart and putting them together again."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.lists import BatchedList
from nestvmap.batching.number import Number
from nestvmap.nested import Jagged
from nestvmap.python.state import objects

Build = Callable[[Sequence[Any]], Any]  # from all the leaves, to one part of the tree
BATCHES = Tensor, Jagged, list
ATOMS = frozenset((int, float, bool, str, bytes, type(None)))


class Node(NamedTuple):
    keys: Sequence[Any]
    children: Sequence[Any]
    make: Callable[[list[Any]], Any]
    form: Any  # equal for nodes that differ only in their children
    kind: Any = None  # of an object, which exists before its children, as they may refer to it
    own_dict: bool = False

    def name(self, parent: str, key: Any) -> str:
        attribute = type(key) is objects.Attribute
        return f"{parent}.{key}" if attribute else f"{parent}[{key!r}]"


class Around(NamedTuple):
    """An object that is being taken apart, in each example, and its copies that are being built."""

    originals: Sequence[Any]
    copies: list[Any]


class _Form:
    """A pytree node's type and static fields, which need not be hashable."""

    def __init__(self, spec: Any) -> None:
        self.spec = spec

    def __hash__(self) -> int:
        return hash(self.spec.type)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Form) and self.spec == other.spec


def open_node(x: Any) -> Node | None:
    """One level of a container, or None for a leaf. A `Jagged` is a leaf."""
    kind = type(x)
    if kind is Tensor or kind in ATOMS or kind is BatchedList:
        return None
    if (shown := objects.class_of(x)) is not kind and shown in (dict, tuple):  # see `fields`
        kind, x = shown, shown(x)
    if kind is dict:
        keys = tuple(x)
        return Node(keys, list(x.values()), lambda parts: dict(zip(keys, parts)), (kind, keys))
    if kind is tuple or kind is list or kind is torch.Size:
        return Node(range(len(x)), x, list if kind is list else tuple, (kind is list, len(x)))
    if x is None or isinstance(x, (Tensor, Jagged, int, float, str)):
        return None
    children, spec = _torch.pytree.tree_flatten(x, is_leaf=lambda part: part is not x)
    if spec.is_leaf():
        return None
    names = tuple(x.keys()) if isinstance(x, dict) else tuple(range(len(children)))
    return Node(names, children, spec.unflatten, _Form(spec))


def open_object(x: Any) -> Node:
    """One level of an object that `objects.can_open`."""
    keys, children = objects.state(x)
    return object_node(objects.class_of(x), keys, children, objects.is_own_dict(x))


def object_node(kind: Any, keys: Any, children: Sequence[Any], own_dict: bool) -> Node:
    def make(parts: list[Any]) -> Any:
        return objects.fill(objects.blank(kind, own_dict), keys, parts)

    return Node(keys, children, make, (kind, keys), kind, own_dict)


def leaves_of(x: Any, opens: Callable[[type], bool] = objects.is_record) -> Iterator[Any]:
    """What a tree holds, once each, also within objects of the classes that `opens` accepts."""
    pending, seen = [x], {}
    while pending:
        x = pending.pop()
        if type(x) in ATOMS or id(x) in seen:
            continue
        seen[id(x)] = x
        if (node := open_node(x)) is not None:
            pending += reversed(node.children)
        elif not isinstance(x, Tensor) and opens(type(x)):
            pending += reversed(objects.state(x)[1])
        else:
            yield x


def children(x: Any) -> Sequence[Any]:
    """What a container or a record holds."""
    if (node := open_node(x)) is not None:
        return node.children
    return objects.state(x)[1] if objects.is_record(type(x)) else ()


def tensors(x: Any) -> list[Tensor]:
    """The tensors in a tree or record."""
    return [x] if isinstance(x, Tensor) else [t for t in leaves_of(x) if isinstance(t, Tensor)]


def likeness(x: Any, seen: dict[int, Any] | None = None) -> Hashable:
    """Equal for values that can stand in for one another. An int if only the object itself can.

    `==` is not enough: it overlooks the sign of zero, time zones and attributes left out of it.
    """
    kind: Any = type(x)
    if kind in ATOMS:
        return kind, repr(x) if kind is float else x
    seen = {} if seen is None else seen
    if (id(x) in seen and kind is not tuple) or isinstance(x, Tensor):
        return id(x)
    seen[id(x)] = x
    if kind is not torch.Size and (node := open_node(x)) is not None:
        return node.form, *[likeness(child, seen) for child in node.children]
    try:
        hash(x)
    except TypeError:
        return id(x)
    plain = objects.can_open(kind)
    if kind.__eq__ is object.__eq__ or kind is Jagged:
        return id(x) if plain else (kind, id(x))
    keys, values = objects.state(x)
    return kind, x, None if plain else repr(x), keys, *[likeness(v, seen) for v in values]


def holds_values(x: Any) -> bool:
    """Whether there is a tensor or a per-example number anywhere in an object."""
    return any(
        isinstance(leaf, (Tensor, Number, BatchedList)) for leaf in leaves_of(x, objects.can_open)
    )


def join(node: Node, parts: list[Build], around: Around | None = None) -> Build:
    make, keys, kind, own_dict = node.make, node.keys, node.kind, node.own_dict  # not the children
    if around is None:
        return lambda leaves: make([part(leaves) for part in parts])
    copies = around.copies

    def build(leaves: Sequence[Any]) -> Any:
        copies.append(objects.blank(kind, own_dict))
        values = [part(leaves) for part in parts]
        return objects.fill(copies.pop(), keys, values)

    return build


def refer_back(items: Sequence[Any], around: Sequence[Around]) -> Build | None:
    """How to rebuild references, weak or not, to an object that each of `items` is inside."""
    weak = type(items[0]) is weakref.ref
    for originals, copies in around:
        if all(
            (x() if weak and type(x) is weakref.ref else x) is original
            for x, original in zip(items, originals)
        ):
            return lambda leaves: weakref.ref(copies[-1]) if weak else copies[-1]
    return None


def batch_dims(x: Any) -> int:
    """The number of batch dims that a container such as a `TensorDict` says that it has."""
    sizes = getattr(x, "batch_size", None) if hasattr(type(x), "unbind") else None
    return len(sizes) if isinstance(sizes, torch.Size) else 0


def is_stack(x: Any) -> bool:
    """Whether a container's children are its slices along a dim, and not its fields."""
    if isinstance(x, tuple):  # Dynamo in torch 2.11 cannot ask the type of an op's results
        return False
    return hasattr(type(x), "unbind") and hasattr(x, "stack_dim")


def take(leaves: list[Any], leaf: Any) -> Build:
    """Add a leaf, and return how to find its replacement."""
    place = len(leaves)
    leaves.append(leaf)
    return lambda values: values[place]


def dims_for(node: Node, dims: Any, name: str, option: str) -> Sequence[Any]:
    """The entry of `in_dims` or `out_dims` for each child of a node."""
    if dims is None or isinstance(dims, int):
        return [dims] * len(node.children)
    given = open_node(dims)
    if given is None or set(given.keys) != set(node.keys):
        raise mismatch(dims, name, option)
    by_key = dict(zip(given.keys, given.children))
    return [by_key[key] for key in node.keys]


def mismatch(dims: Any, name: str, option: str) -> ValueError:
    hint = " A list of examples is one batch, and takes 0." if option == "in_dims" else ""
    return ValueError(
        f"vmap: {option} has {dims!r} for `{name}`. It must be an int, None, or a container of "
        f"those with the same structure.{hint}"
    )
