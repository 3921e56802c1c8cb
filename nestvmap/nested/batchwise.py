"""Choosing and joining whole examples: the operations along the batch dim."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from nestvmap import _torch
from nestvmap.nested import layout
from nestvmap.nested.layout import Parts
from nestvmap.nested.partition import Partition


def narrow(parts: Parts, start: int, count: int) -> Parts:
    packed, dims, axes, rows = parts
    dims, kept = layout.map_partitions(
        dims, rows, lambda p: Partition(p.lengths[start : start + count])
    )
    return (
        packed.narrow(0, int(rows.offsets(torch.device("cpu"))[start]), kept.total),
        dims,
        axes,
        kept,
    )


def select(parts: Parts, index: Tensor) -> Parts:
    packed, dims, axes, rows = parts
    device = packed.device
    with _torch.lasting():
        dims, kept = layout.map_partitions(dims, rows, lambda p: Partition(p.host[index.cpu()]))
    shift = rows.offsets(device)[:-1][index.to(device)] - kept.offsets(device)[:-1]
    source = torch.arange(kept.total, device=device) + shift[kept.owners(device)]
    return packed.index_select(0, source), dims, axes, kept


def cat(batches: Sequence[Parts]) -> Parts:
    columns = list(zip(*[dims for _, dims, _, _ in batches]))
    axes = batches[0][2]
    axes += tuple(
        d
        for d, sizes in enumerate(columns)
        if d not in axes and any(isinstance(n, Partition) or n != sizes[0] for n in sizes)
    )
    batches = [layout.rearrange(parts, axes) for parts in batches]
    with _torch.lasting():
        dims = tuple(
            Partition(torch.cat([layout.ragged(b[1], d).host for b in batches])) if d in axes else n
            for d, n in enumerate(batches[0][1])
        )
    return torch.cat([b[0] for b in batches]), dims, axes, layout.product(dims, axes)
