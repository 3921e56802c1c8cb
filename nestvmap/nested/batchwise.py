"""Choosing and joining whole examples: the operations along the batch dim."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.errors import RaggedShapeError
from nestvmap.kernels.transfer import upload
from nestvmap.nested import checks, heap, layout
from nestvmap.nested.layout import Parts
from nestvmap.nested.partition import Partition, as_count, to_host


def narrow(parts: Parts, start: int, count: int) -> Parts:
    """A view of `count` examples that are known to exist."""
    packed, dims, axes, rows = parts

    def part(whole: Partition) -> Partition:
        if whole.lengths.is_cpu or _torch.is_traced(whole.lengths):
            lengths, host = whole.lengths.narrow(0, start, count).clone(), None
        else:
            lengths, host = [x.narrow(0, start, count).clone() for x in (whole.lengths, whole.host)]
        total = as_count((lengths if host is None else host).sum())
        return Partition(lengths, total, host=host, within=whole)

    with _torch.lasting():
        dims, kept = layout.map_partitions(dims, rows, part)
        first = as_count(rows.offsets(rows.host.device)[start]) if start else 0
    return layout.take_rows(packed, first, kept.total), dims, axes, kept


def select(parts: Parts, index: Any) -> Parts:
    """A copy of the examples that `index` lists or masks."""
    packed, dims, axes, rows = parts
    with _torch.lasting():
        index = _positions(to_host(checks.as_tensor(index, "cpu")), rows.count)
        dims, kept = layout.map_partitions(
            dims, rows, lambda whole: Partition(whole.host.index_select(0, index))
        )
        if not _torch.is_traced(index) and packed.shape[0] * len(index) >= 2**63:
            checks.countable(sum(kept.tolist()))
        starts = rows.offsets(index.device).index_select(0, index)
    return gather(packed, starts, kept), dims, axes, kept


def gather(packed: Tensor, starts: Tensor, rows: Partition) -> Tensor:
    """Packs the runs of rows that begin at `starts` and have the lengths of `rows`."""
    return packed.index_select(0, rows_from(starts, rows, packed.device))


def rows_from(starts: Tensor, rows: Partition, device: torch.device) -> Tensor:
    """The numbers of the rows in those runs."""
    shift = upload(starts, device) - rows.offsets(device)[:-1]
    source = torch.index_select(shift, 0, rows.owners(device))
    return source + torch.arange(source.shape[0], device=device)


def _positions(index: Tensor, count: int) -> Tensor:
    if index.ndim != 1:
        raise IndexError(f"An index of examples has one dim, but this has {tuple(index.shape)}.")
    if index.dtype == torch.bool:
        if index.shape[0] != count:
            raise IndexError(f"The mask has {index.shape[0]} entries for a batch of {count}.")
        return index.nonzero()[:, 0]
    if index.dtype == torch.uint8:
        raise IndexError("A uint8 index could be a mask or positions; convert it to bool or int64.")
    if index.numel() and (index.is_floating_point() or index.is_complex()):
        raise IndexError(f"An index of examples holds integers or bools, not {index.dtype}.")
    index = index.long()
    if index.numel() and not _torch.is_traced(index):
        low, high = map(int, torch.aminmax(index))
        if low >= 0 and high < count:
            return index
    outside = (index < -count) | (index >= count)
    if outside.any():
        i = checks.first_true(outside)
        raise IndexError(f"index[{i}] is {int(index[i])}, out of range for a batch of {count}.")
    return torch.where(index < 0, index + count, index)


def cat(batches: Sequence[Parts]) -> Parts:
    """All the examples in order. A dim is ragged if it is in any batch, or if they differ."""
    if not batches:
        raise RaggedShapeError("Jagged.cat needs at least one batch.")
    kinds = [(len(dims), packed.dtype, packed.device) for packed, dims, _, _ in batches]
    for i, kind in enumerate(kinds):
        for what, found, wanted in zip(("rank", "dtype", "device"), kind, kinds[0]):
            if found != wanted:
                raise RaggedShapeError(
                    f"Jagged.cat cannot mix {what}s: the examples of batch {i} have {what} "
                    f"{found}, and those of batch 0 have {wanted}."
                )
    axes = batches[0][2]
    for d, sizes in enumerate(zip(*[dims for _, dims, _, _ in batches])):
        if d not in axes and any(isinstance(n, Partition) or n != sizes[0] for n in sizes):
            axes += (d,)
    batches = [layout.rearrange(parts, axes) for parts in batches]
    if not torch.compiler.is_compiling():
        checks.countable(sum(parts[0].shape[0] for parts in batches))
    with _torch.lasting():
        partitions = [
            Partition(torch.cat([layout.ragged(dims, d).host for _, dims, _, _ in batches]))
            for d in axes
        ]
    return layout.assemble(heap.cat([parts[0] for parts in batches]), partitions, axes)
