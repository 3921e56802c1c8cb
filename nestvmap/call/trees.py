"""Taking arguments and results apart and putting them together again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.nested import Jagged

Build = Callable[[Sequence[Any]], Any]  # from all the leaves, to one part of the tree
BATCHES = Tensor, Jagged, list


class Node(NamedTuple):
    keys: Sequence[Any]
    children: Sequence[Any]
    make: Callable[[list[Any]], Any]
    form: Any  # equal for nodes that differ only in their children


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


def join(node: Node, parts: list[Build]) -> Build:
    make = node.make  # not the node, whose children would stay alive
    return lambda leaves: make([part(leaves) for part in parts])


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
