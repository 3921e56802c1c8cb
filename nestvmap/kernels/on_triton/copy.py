"""Kernels that only move rows. Each program writes one tile of the result."""

# mypy: allow-untyped-defs
from __future__ import annotations

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.types import Number

from nestvmap.kernels.on_triton import grid
from nestvmap.kernels.on_triton.grid import extent, owners, split
from nestvmap.kernels.on_triton.segment import as_rows, flat_tile, launch_flat

__all__ = ["copy_runs", "from_padded", "pair_transpose", "segment_broadcast", "to_padded"]

_OTHER_DTYPES = (torch.float64, torch.int64, torch.int32)


@grid.kernel
def _gather(
    out, total, width, values, row_stride, offsets, count, length, x_offsets, y_offsets,
    OP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = flat_tile(total, width, ROWS, COLUMNS)
    segment = owners(offsets, count, rows)
    start, present = tl.load(offsets + segment), mask
    if OP == "broadcast":
        source = segment
    elif OP == "runs":  # `x_offsets` is where they start
        source = tl.load(x_offsets + segment) + rows - start
    elif OP == "from_padded":
        source, present = segment * length + rows - start, mask & (rows - start < length)[:, None]
    else:
        j, i = split(rows - start, tl.maximum(extent(x_offsets, segment)[1], 1))
        source = start + i * extent(y_offsets, segment)[1] + j
    x = tl.load(values + source[:, None] * row_stride + columns, present, 0)
    tl.store(out + rows[:, None] * width + columns, x, mask)


@grid.kernel
def _pad(
    out, total, width, values, row_stride, offsets, length, fill,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = flat_tile(total, width, ROWS, COLUMNS)
    segment, position = split(tl.minimum(rows, total - 1), length)
    start, size = extent(offsets, segment)
    present = mask & (position < size)[:, None]
    x = tl.load(values + (start + position)[:, None] * row_stride + columns, present)
    tl.store(out + rows[:, None] * width + columns, tl.where(present, x, tl.load(fill)), mask)


def _takes(values: Tensor) -> bool:
    return grid.takes(values) or (values.dtype in _OTHER_DTYPES and grid.reaches(values.device))


def _move(
    op: str, values: Tensor, offsets: Tensor, total: int, length: int = 0, *xy: Tensor | None
) -> Any:
    if not _takes(values):
        return NotImplemented
    rows, out = as_rows(values), values.new_empty(total, *values.shape[1:])
    args = rows, rows.stride(0), offsets, offsets.shape[0] - 1, length, *(xy or (None, None))
    return launch_flat(_gather, out, total, *args, OP=op)


def segment_broadcast(values: Tensor, offsets: Tensor, total: int) -> Any:
    return _move("broadcast", values, offsets, total)


def copy_runs(values: Tensor, starts: Tensor, offsets: Tensor, total: int) -> Any:
    return _move("runs", values, offsets, total, 0, starts.contiguous(), None)


def from_padded(padded: Tensor, offsets: Tensor, total: int) -> Any:
    return _move("from_padded", padded.flatten(0, 1), offsets, total, padded.shape[1])


def pair_transpose(p: Tensor, x_offsets: Tensor, y_offsets: Tensor, pair_offsets: Tensor) -> Any:
    return _move("transpose", p, pair_offsets, p.shape[0], 0, x_offsets, y_offsets)


def to_padded(values: Tensor, offsets: Tensor, length: int, fill: Number) -> Any:
    if not _takes(values):
        return NotImplemented
    rows, count = as_rows(values), offsets.shape[0] - 1
    out = values.new_empty(count, length, *values.shape[1:])
    args = rows, rows.stride(0), offsets, length, values.new_full((1,), fill)
    return launch_flat(_pad, out, count * length, *args)
