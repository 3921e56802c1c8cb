"""From a list of tensors to one packed buffer."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from nestvmap import _torch
from nestvmap.errors import RaggedShapeError
from nestvmap.nested import layout
from nestvmap.nested.container import Jagged
from nestvmap.nested.layout import Axes
from nestvmap.nested.partition import Partition

RaggedDims = int | Sequence[int] | None


def pack(
    items: Sequence[Tensor], name: str = "data", ragged_dims: RaggedDims = None
) -> Tensor | Jagged:
    """Copies `items` into a batch that is ragged in `ragged_dims`, or else wherever they differ.

    With no ragged dim the result is an ordinary tensor. Errors call the list `name`.
    """
    if not items:
        raise RaggedShapeError(
            f"`{name}` is empty: a batch needs an example to take its shape from."
        )
    _check_alike(items, name)
    shapes = [x.shape for x in items]
    columns = list(zip(*shapes))
    if ragged_dims is None:
        axes = tuple([d for d, sizes in enumerate(columns) if min(sizes) != max(sizes)])
    else:
        axes = declared_axes(ragged_dims, len(columns), name)
    if not axes:
        return torch.stack(list(items))
    dims = tuple([_partition(n) if d in axes else n[0] for d, n in enumerate(columns)])
    rows = layout.product(dims, axes)
    if len(axes) == 1:
        return Jagged(torch.cat(list(items), axes[0]).movedim(axes[0], 0), dims, axes, rows)
    order = [*axes, *layout.fixed_axes(len(dims), axes)]
    packed = torch.cat([x.permute(order).flatten(0, len(axes) - 1) for x in items])
    return Jagged(packed, dims, axes, rows)


def declared_axes(ragged_dims: int | Sequence[int], rank: int, name: str) -> Axes:
    """`ragged_dims`, which count the batch as dim 0, as dims of one example."""
    listed = [ragged_dims] if isinstance(ragged_dims, int) else ragged_dims
    return tuple(sorted({d - 1 if d > 0 else d + rank for d in listed}))


def _partition(sizes: Sequence[int]) -> Partition:
    with _torch.lasting():
        return Partition(torch.tensor(sizes, device="cpu"), sum(sizes))


def _check_alike(items: Sequence[Tensor], name: str) -> None:
    first = items[0]
    for i, x in enumerate(items):
        for what in ("ndim", "dtype", "device"):
            if getattr(x, what) != getattr(first, what):
                raise RaggedShapeError(
                    f"`{name}` mixes {what}s: example {i} has shape {tuple(x.shape)}."
                )


def jagged(data: Sequence[Tensor], ragged_dims: RaggedDims = None) -> Jagged:
    if isinstance(data, Tensor):
        return from_nested(data)
    out = pack(data, "data", ragged_dims)
    return out if isinstance(out, Jagged) else pack(data, "data", 1)  # type: ignore[return-value]


def from_nested(nt: Tensor) -> Jagged:
    return jagged(nt.unbind(), nt._ragged_idx if nt.layout == torch.jagged else None)  # type: ignore
