"""The arguments of a call: which of them are mapped, and how many examples they hold."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nestvmap._compat import _autograd, _torch
from nestvmap.batching.lists import BatchedList
from nestvmap.errors import NestvmapError, RaggedValueError
from nestvmap.nested import Jagged, from_nested
from nestvmap.python.state import objects, trees


class Mapped:
    """A mapped argument: a list, a `Jagged`, a nested tensor, or a dense tensor, batch first."""

    def __init__(self, value: Any, name: str, dim: int = 0) -> None:
        self.value, self.name = value, name
        self.dim = dim  # where the caller had the batch
        self.in_tuple: str | None = None  # the name of a tuple that holds it
        self.nested = isinstance(value, Tensor) and _torch.is_nested(value)
        self._jagged: Jagged | None = None
        self._ids: set[int] | None = None
        self.ragged = self.nested or not isinstance(value, Tensor)
        self.count: Any = None  # of a `BatchedList`, which has one for each outer example
        if type(value) is not BatchedList:
            if isinstance(value, Jagged):
                value._check()
            self.count = len(value) if isinstance(value, list) else value.size(0)

    def ids(self) -> set[int]:
        """Of a list's items."""
        if self._ids is None:
            self._ids = set(map(id, self.value))
        return self._ids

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
        return _autograd.writable(examples) if examples and not self.nested else examples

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
    if name.startswith("__") and not name.endswith("__"):
        name = f"_{owner.rpartition('.')[2].lstrip('_')}{name}"
    return any(c.__qualname__ == owner and vars(c).get(name, f) is not f for c in kind.__mro__)


class _Found(NamedTuple):
    mapped: list[Mapped]
    shared: dict[str, Any]
    lists: bool  # whether a list is a batch


def find_mapped(
    names: Sequence[str],
    in_dims: Any,
    args: tuple[Any, ...],
    lists: bool = True,
    shared: Any = None,
) -> tuple[list[Mapped], trees.Build]:
    """The mapped arguments, and how to rebuild `args` around their replacements.

    The dict `shared` gets the other arguments, by name.
    """
    if isinstance(in_dims, (tuple, list)):
        if len(in_dims) != len(args):
            raise ValueError(
                f"vmap: in_dims has {len(in_dims)} entries, but the function was called with "
                f"{len(args)} positional arguments. Keyword arguments are never mapped."
            )
    else:
        in_dims = [in_dims] * len(args)
    found = _Found([], {} if shared is None else shared, lists)
    parts = [
        _visit(arg, in_dims[i], names[i] if i < len(names) else f"args[{i}]", found)
        for i, arg in enumerate(args)
    ]
    if not found.mapped:
        raise ValueError("vmap: no argument is mapped. Pass a batch as a positional argument.")
    return found.mapped, lambda values: [part(values) for part in parts]


def _visit(value: Any, dim: Any, name: str, found: _Found, in_object: bool = False) -> trees.Build:
    lists = found.lists
    if dim is None:
        found.shared[name] = value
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
        return trees.take(found.mapped, Mapped(value, name, dim))
    if isinstance(dim, int) and trees.batch_dims(value):
        return _visit_batched_container(value, dim, name, found)
    node = None if isinstance(value, list) and isinstance(dim, dict) else trees.open_node(value)
    kind = type(value)
    if node is None and (isinstance(value, Mapping) or objects.has_fields(kind)):
        node = trees.open_object(value) if objects.can_open(kind) else None
    if node is None and not isinstance(dim, int):
        raise trees.mismatch(dim, name, "in_dims")
    if node is None and in_object:
        found.shared[name] = value
        return lambda values: value
    if node is None:
        raise ValueError(
            f"vmap: `{name}` is mapped, but a {kind.__name__} is not a batch. Pass "
            f"{_as_batch(value, name)}, a tensor or a Jagged, or use in_dim None for an argument "
            "that all examples share."
        )
    dims, first = trees.dims_for(node, dim, name, "in_dims"), len(found.mapped)
    parts = [
        _visit(x, d, node.name(name, key), found, in_object or node.kind is not None)
        for key, x, d in zip(node.keys, node.children, dims)
    ]
    if kind is tuple and lists:
        for argument in found.mapped[first:]:
            argument.in_tuple = name
    return trees.join(node, parts)


def _as_batch(value: Any, name: str) -> str:
    if any(hasattr(value, x) for x in ("__arrow_c_array__", "__arrow_c_stream__", "column_name")):
        return f"nestvmap.jagged({name})"
    listable = isinstance(value, Iterable) and not isinstance(value, (str, bytes))
    listable &= not objects.can_open(type(value))  # a graph or a cache iterates over its parts
    return f"list({name})" if listable else "a list of examples"


def _no_such_dim(dim: int, name: str, shape: Sequence[int]) -> ValueError:
    return ValueError(
        f"vmap: in_dim is {dim} for `{name}`, which has shape {tuple(shape)}. "
        "Use None for an argument that all examples share."
    )


def _visit_batched_container(value: Any, dim: int, name: str, found: _Found) -> trees.Build:
    """A container with batch dims of its own is mapped over those, whatever it holds."""
    sizes = list(value.batch_size)
    if not -len(sizes) <= dim < len(sizes):
        raise _no_such_dim(dim, name, sizes)
    dim %= len(sizes)
    node = None if trees.is_stack(value) else trees.open_node(value)
    if node is None or not all(
        isinstance(x, Tensor) or (trees.tensors(x) and not trees.is_stack(x)) for x in node.children
    ):
        return trees.take(found.mapped, Mapped(list(value.unbind(dim)), name))
    pairs = zip(node.keys, node.children)
    build = trees.join(node, [_visit(x, dim, node.name(name, k), found) for k, x in pairs])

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
