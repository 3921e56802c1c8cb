"""From a list of tensors to one packed buffer."""

from __future__ import annotations

import contextlib
import math
import operator
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.errors import RaggedShapeError
from nestvmap.nested import checks, heap, layout
from nestvmap.nested.container import Jagged
from nestvmap.nested.layout import Axes
from nestvmap.nested.partition import Partition, from_array

RaggedDims = int | Sequence[int] | None

_dtype_of, _device_of, _shape_of = map(operator.attrgetter, ("dtype", "device", "shape"))


def pack(
    items: Sequence[Tensor], name: str = "data", ragged_dims: RaggedDims = None, default: Axes = ()
) -> Tensor | Jagged:
    """Copies `items` into a batch that is ragged in `ragged_dims`, or else wherever they differ.

    If they differ nowhere, the ragged dims of each example are `default`. With no ragged dim the
    result is an ordinary tensor. Errors call the list `name`.
    """
    if not torch.compiler.is_dynamo_compiling() and _torch.any_autocast():
        with _torch.no_autocast():  # whose `cat` refuses the other half-precision dtype
            return pack(items, name, ragged_dims, default)
    if not isinstance(items, list):
        items = list(items)
    if not items:
        raise RaggedShapeError(f"`{name}` is empty: a batch takes its shape from its examples.")
    _check_tensor(items[0], 0, name)
    axes = None if ragged_dims is None else declared_axes(ragged_dims, items[0].ndim, name)
    default = default if items[0].ndim else ()
    if not torch.compiler.is_compiling():
        try:
            guess = (_sample_axes(items) or default) if axes is None else axes
            batch = _pack_unread(items, guess) if len(guess) < 2 else None
        except (RuntimeError, TypeError, AttributeError, IndexError):
            batch = None  # the guess was wrong, or the list is bad and the checks below say how
        if batch is not None:
            return batch
    return _pack_by_shapes(items, axes, default, name)


def differing_axes(items: list[Tensor], name: str) -> Axes:
    """The dims that `pack` would make ragged. Raises as it does for a list that is no batch."""
    return tuple([d for d, sizes in enumerate(zip(*_shapes(items, name))) if _differ(sizes)])


def declared_axes(ragged_dims: int | Sequence[int], rank: int, name: str) -> Axes:
    """`ragged_dims`, which count the batch as dim 0, as dims of one example."""
    axes: list[int] = []
    for d in ragged_dims if isinstance(ragged_dims, Sequence) else [ragged_dims]:
        if isinstance(d, bool) or not isinstance(d, int):
            raise TypeError(f"`ragged_dims` for `{name}` must hold ints, but is {ragged_dims!r}.")
        axis = layout.concrete(d + rank if d < 0 else d - 1, rank)
        if not 0 <= axis < rank or axis in axes:
            raise RaggedShapeError(
                f"`ragged_dims` is {ragged_dims}, but the examples of `{name}` have {rank} dims. "
                "Name each ragged dim once, counting the batch as dim 0."
            )
        axes.append(axis)
    return tuple(sorted(axes))


def _sample_axes(items: list[Tensor]) -> Axes:
    """The dims in which a few of the examples differ."""
    sample = [x.shape for x in items[:: len(items) // 4 + 1]]
    return tuple([d for d, sizes in enumerate(zip(items[-1].shape, *sample)) if _differ(sizes)])


def _pack_unread(items: list[Tensor], axes: Axes) -> Tensor | Jagged | None:
    """Packs over at most one dim and leaves the other sizes for torch to check.

    Reading every shape in Python would cost more than concatenating small tensors does.
    """
    if len(set(map(_dtype_of, items))) > 1:
        return None
    if not axes:
        return torch.stack(items)
    first, (axis,) = items[0].shape, axes
    row = first[:axis].numel() * first[axis + 1 :].numel()
    if not row:
        return None
    numels = list(map(Tensor.numel, items))
    if not all(numels) and any(x.ndim != len(first) for x, n in zip(items, numels) if not n):
        return None  # torch.cat accepts the shape (0,) among tensors of any rank
    packed = heap.cat(items, axis)
    with _torch.lasting():
        lengths = from_array(array("q", numels))
        rows = Partition(lengths if row == 1 else lengths.floor_divide_(row), packed.shape[axis])
    dims = (*first[:axis], rows, *first[axis + 1 :])
    return Jagged(packed.movedim(axis, 0) if axis else packed, dims, axes, rows)


def _pack_by_shapes(
    items: list[Tensor], axes: Axes | None, default: Axes, name: str
) -> Tensor | Jagged:
    columns = list(zip(*_shapes(items, name)))
    differing = [d for d, sizes in enumerate(columns) if _differ(sizes)]
    if axes is None:
        axes = tuple(differing) or default
    for d in differing:
        if d not in axes:
            i = next(i for i, n in enumerate(columns[d]) if n != columns[d][0])
            raise RaggedShapeError(
                f"`{name}` differs in dim {d + 1} (counting the batch as dim 0), which is not in "
                f"`ragged_dims`: {_contrast(items, i)}."
            )
    if not axes:
        return torch.stack(items)
    if not torch.compiler.is_compiling():
        checks.countable(sum(map(math.prod, zip(*[columns[d] for d in axes]))))
        checks.countable(max(sum(columns[d]) for d in axes))
    with _torch.lasting():
        partitions = [Partition(_lengths(columns[d]), sum(columns[d])) for d in axes]
    return Jagged(*layout.assemble(_concatenate(items, axes), partitions, axes))


def _concatenate(items: list[Tensor], axes: Axes) -> Tensor:
    first, last, shape = axes[0], axes[-1], items[0].shape
    if first == last:
        return heap.cat(items, first).movedim(first, 0)
    if last == len(axes) - 1 and len(items) > 1 and not torch.compiler.is_compiling():
        fixed = shape[last + 1 :]
        if fixed.numel():  # each example's own order is the packed one
            return _torch.flatten_dense_tensors(items).view(-1, *fixed)
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        items = list(map(_with_contiguous_gradient, items))
    if last - first == len(axes) - 1:
        return heap.cat([x.flatten(first, last) for x in items], first).movedim(first, 0)
    order = [*axes, *layout.fixed_axes(len(shape), axes)]
    return heap.cat([x.permute(order).flatten(0, len(axes) - 1) for x in items])


def _with_contiguous_gradient(x: Tensor) -> Tensor:
    """A contiguous result, as a view that does not pass the batch's order on to its gradient.

    Torch's CPU backward of `batch_norm` misreads one image's gradient if its channels come last.
    """
    return x.view(-1).view(x.shape) if x.grad_fn is not None and x.is_contiguous() else x


def _differ(sizes: tuple[int, ...]) -> bool:
    if torch.compiler.is_compiling():
        return any(n != sizes[0] for n in sizes)
    return sizes.count(sizes[0]) != len(sizes)


def _lengths(sizes: tuple[int, ...]) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.tensor(sizes, dtype=torch.int64, device="cpu")
    return from_array(array("q", sizes))


def _shapes(items: list[Tensor], name: str) -> list[torch.Size]:
    """The shapes of `items`, which must be tensors of one rank, dtype and device."""
    if not torch.compiler.is_compiling() and set(map(type, items)) == {Tensor}:
        with contextlib.suppress(RuntimeError):  # a nested tensor has no shape
            shapes = list(map(_shape_of, items))
            kinds = map(len, shapes), map(_dtype_of, items), map(_device_of, items)
            if all(len(set(kind)) == 1 for kind in kinds):
                return shapes
    dtype, device, rank = items[0].dtype, items[0].device, items[0].ndim
    shapes = []
    for x in items:
        if not isinstance(x, Tensor) or x.is_nested:
            _check_tensor(x, len(shapes), name)
        shape = x.shape
        if len(shape) != rank:
            raise RaggedShapeError(f"`{name}` mixes ranks: {_contrast(items, len(shapes))}.")
        if x.dtype != dtype or x.device != device:
            what = "dtype" if x.dtype != dtype else "device"
            raise RaggedShapeError(
                f"`{name}` mixes {what}s: example {len(shapes)}, of shape {tuple(shape)}, has "
                f"{what} {getattr(x, what)}, and example 0 has {getattr(items[0], what)}."
            )
        shapes.append(shape)
    return shapes


def _check_tensor(item: Any, index: int, name: str) -> None:
    if not isinstance(item, Tensor) or item.is_nested:
        kind = "nested tensor" if isinstance(item, Tensor) else type(item).__name__
        raise TypeError(f"`{name}` must hold dense tensors, but example {index} is a {kind}.")


def _contrast(items: list[Tensor], i: int) -> str:
    return (
        f"example {i} has shape {tuple(items[i].shape)}, and example 0 has {tuple(items[0].shape)}"
    )
