"""`jagged`: from whatever holds the examples to a `Jagged`."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.errors import RaggedShapeError
from nestvmap.nested import arrow, checks, interop, layout
from nestvmap.nested.container import Jagged
from nestvmap.nested.packing import RaggedDims, declared_axes, pack
from nestvmap.nested.partition import Partition, from_array


def jagged(data: Any, ragged_dims: RaggedDims = None) -> Jagged:
    """A batch of the examples in `data`: tensors, arrays or lists of numbers, a torch.nested
    tensor or an Arrow column of lists.

    `ragged_dims` counts the batch as dim 0. By default the ragged dims are those in which the
    examples differ, or dim 1 if they all have one shape.
    """
    if isinstance(data, Tensor) and data.is_nested:
        data = from_nested(data)
    elif not isinstance(data, (Jagged, Tensor, list)) and (parts := arrow.from_arrow(data)):
        data = Jagged(*parts)
    if not isinstance(data, Jagged):
        if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
            raise TypeError(f"`data` must be a sequence of examples, not a {type(data).__name__}.")
        if not isinstance(data, Tensor):
            data = pack_any(
                data if isinstance(data, list) else list(data), "data", ragged_dims, (0,)
            )
        if isinstance(data, Tensor):
            data = _from_dense(data)
    if ragged_dims is None:
        return data
    axes = declared_axes(ragged_dims, len(data._dims), "data")
    if not axes:
        raise RaggedShapeError("`ragged_dims` is empty, but a Jagged has at least one ragged dim.")
    if any(d not in axes for d in data._parts[2]):
        return jagged(data.unbind(), ragged_dims)
    if len(axes) == len(data._axes):
        return data
    return Jagged(*layout.rearrange(data._parts, axes))


def from_nested(nested: Tensor) -> Jagged:
    """A torch.nested tensor of either layout, as a view where the layout allows."""
    if nested.layout == torch.jagged:
        return Jagged(*interop.from_jagged_layout(nested))
    return Jagged(*interop.from_strided_layout(nested))


def pack_any(
    items: list[Any], name: str, ragged_dims: RaggedDims, default: layout.Axes = ()
) -> Tensor | Jagged:
    """`pack` for examples that may also be arrays or lists of numbers."""
    if all(issubclass(kind, Tensor) for kind in set(map(type, items))):
        return pack(items, name, ragged_dims, default)
    if (batch := _pack_numbers(items, ragged_dims, default)) is not None:
        return batch
    tensors = [_as_example(x, i, name) for i, x in enumerate(items)]
    # Lists of numbers have no dtype of their own, and an empty one has no rank either.
    lists = [i for i, x in enumerate(items) if isinstance(x, list | tuple)]
    filled = [i for i in lists if tensors[i].numel()]
    if filled:
        dtype = reduce(torch.promote_types, {tensors[i].dtype for i in filled})
        for i in filled:
            if tensors[i].dtype != dtype:
                tensors[i] = torch.as_tensor(items[i], dtype=dtype)
    model = next((x for x in tensors if x.numel()), tensors[0])
    for i in lists:
        if not tensors[i].numel():
            shape = tensors[i].shape
            tensors[i] = model.new_empty((*shape, *model.shape[len(shape) :]))
    return pack(tensors, name, ragged_dims, default)


def _pack_numbers(items: list[Any], ragged_dims: RaggedDims, default: layout.Axes) -> Any:
    """Flat lists of ints, such as token ids, without a tensor for each. None for anything else."""
    if torch.compiler.is_compiling() or set(map(type, items)) != {list}:
        return None
    flat, lengths = list(itertools.chain.from_iterable(items)), array("q", map(len, items))
    ragged = ragged_dims == 1 or (ragged_dims is None and (default or len(set(lengths)) > 1))
    if not ragged or type(ragged_dims) is bool or set(map(type, flat)) != {int}:
        return None
    try:
        values = from_array(array("q", flat)).to(torch.get_default_device())
    except OverflowError:
        return None
    with _torch.lasting():
        rows = Partition(from_array(lengths), len(flat))
    return Jagged(values, (rows,), (0,), rows)


def _as_example(item: Any, index: int, name: str) -> Tensor:
    try:
        tensor = checks.as_tensor(item)
        if isinstance(item, list | tuple) and not tensor.numel() and _has_numbers(item):
            raise ValueError("its rows differ in length")  # torch reads [[], [1]] as empty
    except (TypeError, ValueError, RuntimeError) as error:
        raise RaggedShapeError(f"Example {index} of `{name}` is not a tensor: {error}") from error
    return tensor


def _has_numbers(item: Any) -> bool:
    return not isinstance(item, list | tuple) or any(map(_has_numbers, item))


def _from_dense(dense: Tensor) -> Jagged:
    if dense.ndim < 2:
        raise RaggedShapeError(
            f"`data` has shape {tuple(dense.shape)}, so its examples have no dim to be ragged in."
        )
    count, length = dense.shape[:2]
    with _torch.lasting():
        lengths = torch.full((count,), length, dtype=torch.int64, device="cpu")
    return Jagged(*layout.assemble(dense.flatten(0, 1), [Partition(lengths, count * length)], (0,)))
