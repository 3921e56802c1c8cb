"""To and from dense batches with padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap import kernels
from nestvmap._compat import _torch
from nestvmap.errors import RaggedShapeError
from nestvmap.kernels.transfer import upload
from nestvmap.nested import building, checks, layout, views
from nestvmap.nested.layout import Parts
from nestvmap.nested.partition import Partition, as_count, to_host

Size = int | Sequence[int] | None

# Torch has no indexed writes for these, so they are padded in a dtype that holds their values.
_WIDER = {
    **dict.fromkeys((torch.uint16, torch.uint32, torch.uint64), torch.int64),
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2), torch.float32),
}


def from_padded(padded: Any, lengths: Any, mask: Any) -> Parts:
    if (lengths is None) == (mask is None):
        raise TypeError("Jagged.from_padded takes either `lengths` or `mask`.")
    padded = checks.as_tensor(padded)
    checks.rank_at_least(padded, 2, "padded", "(batch, length, ...)")
    if mask is not None:
        return _from_mask(padded, mask)
    with _torch.lasting():
        lengths = checks.integers(lengths, "lengths")
        if lengths.shape[0] != padded.shape[0]:
            raise RaggedShapeError(
                f"Got {lengths.shape[0]} lengths, but `padded` has shape {tuple(padded.shape)}."
            )
        host = checks.fits(to_host(lengths), padded.shape[1])
        rows = building.partition(host, lengths.device, as_count(host.sum()))
    packed = kernels.from_padded(padded, rows.offsets(padded.device), rows.total)
    return layout.assemble(packed, [rows], (0,))


def _from_mask(padded: Tensor, mask: Any) -> Parts:
    with _torch.lasting():
        mask = checks.as_tensor(mask, "cpu")
        if mask.shape != padded.shape[:2]:
            raise RaggedShapeError(
                f"`mask` has shape {tuple(mask.shape)}, but `padded` has shape "
                f"{tuple(padded.shape)}, which needs a mask of {tuple(padded.shape[:2])}."
            )
        if mask.dtype != torch.bool:
            mask = checks.binary(mask.detach())
        source = upload(mask.flatten().nonzero()[:, 0], padded.device)
        rows = Partition(mask.sum(1), source.shape[0])
    return layout.assemble(padded.flatten(0, 1).index_select(0, source), [rows], (0,))


def to_padded(parts: Parts, padding: Any, size: Size) -> Tensor:
    packed, dims, axes, rows = parts
    if isinstance(padding, Tensor | str) or padding is None:
        raise TypeError(f"`padding` must be a number, not a {type(padding).__name__}.")
    if packed.dtype in _WIDER:
        wide = packed.to(_WIDER[packed.dtype])
        return to_padded((wide, dims, axes, rows), padding, size).to(packed.dtype)
    widths, partitions = _widths(parts, size)
    _, dims, _, rows = layout.assemble(packed, partitions, axes)
    device = packed.device
    if len(axes) == 1:
        out = kernels.to_padded(packed, rows.offsets(device), widths[0], padding)
    else:
        where = (rows.owners(device), *layout.coordinates(dims, axes, rows, device))
        out = packed.new_full((rows.count, *widths, *packed.shape[1:]), padding)
        out = out.index_put_(where, packed)
    out = out.permute(0, *[1 + d for d in layout.logical_order(len(dims), axes)])
    if isinstance(size, Sequence):
        extra = [0 if n == -1 else n - has for n, has in zip(size, out.shape)]
        if any(n != 0 for n in extra):
            larger = out.new_full([has + n for has, n in zip(out.shape, extra)], padding)
            larger[tuple([slice(has) for has in out.shape])] = out
            return larger
    return out.contiguous()


def mask(parts: Parts, size: Size) -> Tensor:
    packed, _, axes, _ = parts
    widths, partitions = _widths(parts, size)
    inside = None
    for k, d in enumerate(sorted(axes)):
        width, lengths = widths[axes.index(d)], partitions[axes.index(d)].on(packed.device)
        along = torch.arange(width, device=packed.device) < lengths[:, None]
        along = along[(slice(None), *[None] * k)]
        inside = along if inside is None else inside[..., None] & along
    assert inside is not None
    return inside


def _widths(parts: Parts, size: Size) -> tuple[list[int], list[Partition]]:
    """The padded length of each of the ragged dims, and partitions known to fit in them."""
    packed, dims, axes, rows = parts
    if isinstance(size, Sequence):
        least = [rows.count, *[0 if isinstance(n, Partition) else n for n in dims]]
        if (
            len(size) != len(least)
            or (size[0] != -1 and size[0] != rows.count)
            or any(n != -1 and n < has for n, has in zip(size, least))
        ):
            raise RaggedShapeError(
                f"`size` is {tuple(size)}, but must hold a batch of shape {views.shape_of(parts)}."
            )
        asked = [size[1 + d] for d in axes]
    else:
        asked = [-1 if size is None else size] * len(axes)
    widths, partitions = [], []
    for d, width in zip(axes, asked):
        partition = layout.ragged(dims, d)
        if _torch.is_traced(packed):
            lengths = partition.lengths if width == -1 else checks.fits(partition.lengths, width)
            partition = Partition(lengths, packed.shape[0] if len(axes) == 1 else None)
        elif width != -1 and width < partition.max:
            checks.fits(partition.host, width)
        widths.append(partition.max if width == -1 else width)
        partitions.append(partition)
    return widths, partitions
