"""Order by counting: a selection finds its value bit by bit, and a sort finds each rank."""

# mypy: allow-untyped-defs
from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nestvmap.kernels import reference
from nestvmap.kernels.on_triton import grid
from nestvmap.kernels.on_triton.grid import block_at, cdiv, extent, program, takes, tile
from nestvmap.kernels.on_triton.segment import NAN_KEY, as_rows, order_key
from nestvmap.kernels.transfer import known_lengths

__all__ = ["segment_argsort", "segment_select", "segment_topk"]

_LONGEST_RANKED = 1024  # counting is quadratic, so longer segments go to torch's sort
_RANK_ROWS = 32


@triton.jit
def _keys(at, row_stride, rows, length, live, DESCENDING: tl.constexpr):
    """Keys from 0 to 2^32 - 1, and 2^32 outside the segment."""
    mask = (rows < length) & live
    key = order_key(tl.load(at + rows.to(tl.int64) * row_stride, mask, 0.0).to(tl.float32))
    return tl.where(mask, (-1 - key if DESCENDING else key) + (1 << 31), 1 << 32)


@triton.jit
def _count_below(
    bound, at, row_stride, length, live, DESCENDING: tl.constexpr, ROWS: tl.constexpr
):  # fmt: skip
    total = tl.zeros_like(bound)
    for done in range(0, length, ROWS):
        keys = _keys(at, row_stride, done + tl.arange(0, ROWS)[:, None], length, live, DESCENDING)
        total += tl.sum((keys < bound).to(tl.int32), 0, keep_dims=True)
    return total


@grid.kernel
def _select(
    out, values, row_stride, offsets, ks, count, width,
    OP: tl.constexpr, DESCENDING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """For "topk", `ks` is the result's offsets, and the leaders are stored in order of position."""
    segment, part = program(tl.cdiv(width, COLUMNS))
    start, length = extent(offsets, segment)
    columns = part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, live, zero = values + start * row_stride + columns, columns < width, tl.zeros_like(columns)
    length = length.to(tl.int32)
    if OP == "topk":
        first, k = extent(ks, segment)
        rank = zero + k - 1
    elif OP == "kthvalue":
        rank = zero + tl.load(ks + segment) - 1
    else:
        numbers = _count_below(
            zero + NAN_KEY + (1 << 31), at, row_stride, length, live, False, ROWS
        )
        rank = tl.maximum(numbers - 1, 0) // 2
        if OP == "median":
            rank = tl.where(numbers < length, numbers, rank)
    found, below, bit = zero, zero, zero + (1 << 31)
    for _ in range(32):
        fewer = _count_below(found + bit, at, row_stride, length, live, DESCENDING, ROWS)
        found, below = (
            tl.where(fewer <= rank, found + bit, found),
            tl.where(fewer <= rank, fewer, below),
        )
        bit = bit >> 1
    taken = zero
    for done in range(0, length, ROWS):
        rows = done + tl.arange(0, ROWS)[:, None]
        keys = _keys(at, row_stride, rows, length, live, DESCENDING)
        equal = (keys == found).to(tl.int32)
        place = below + tl.cumsum(equal, 0) - 1  # the rank of those that equal the value found
        below += tl.sum(equal, 0, keep_dims=True)
        if OP == "topk":
            leads = ((keys < found) | ((keys == found) & (place <= rank))).to(tl.int32)
            target = first + taken + tl.cumsum(leads, 0) - 1
            tl.store(out + target * width + columns, rows, leads != 0)
            taken += tl.sum(leads, 0, keep_dims=True)
        else:
            hit = (keys == found) & (place == rank)
            taken += tl.sum(tl.where(hit, rows, 0), 0, keep_dims=True)
    if OP != "topk":
        tl.store(out + segment * width + columns, taken, live)


@grid.kernel
def _rank(
    out, values, row_stride, offsets, count, width, DESCENDING: tl.constexpr, ROWS: tl.constexpr
):  # fmt: skip
    slot, column = program(width)
    segment, first = block_at(offsets, count, slot, ROWS)
    start, length = extent(offsets, segment)
    at, rows = values + start * row_stride + column, first + tl.arange(0, ROWS)
    # With its position in the low bits, no key equals another and the sort is stable.
    keys = (_keys(at, row_stride, rows, length, rows >= 0, DESCENDING) << 16) + rows
    rank = tl.zeros((ROWS,), tl.int32)
    for done in range(0, tl.where(first < length, length, 0), ROWS):
        others = done + tl.arange(0, ROWS)
        rivals = (_keys(at, row_stride, others, length, others >= 0, DESCENDING) << 16) + others
        rank += tl.sum((rivals[None, :] < keys[:, None]).to(tl.int32), 1)
    tl.store(out + (start + rank) * width + column, rows, rows < length)


def segment_argsort(values: Tensor, offsets: Tensor, descending: bool, stable: bool) -> Any:
    if not takes(values):
        return NotImplemented
    if values.shape[0] > _LONGEST_RANKED:
        lengths = known_lengths(offsets)
        if lengths is None or lengths.max() > _LONGEST_RANKED:
            return NotImplemented
    rows, out = as_rows(values), offsets.new_empty(values.shape)
    grid.launch(
        _rank, grid.slots(offsets, rows.shape[0], _RANK_ROWS) * rows.shape[1],
        out, rows, rows.stride(0), offsets, offsets.shape[0] - 1, rows.shape[1],
        DESCENDING=descending, ROWS=_RANK_ROWS,
    )  # fmt: skip
    return out


def _launch(
    op: str, total: int, values: Tensor, offsets: Tensor, ks: Tensor | None, descending: bool
) -> Tensor:
    rows, count = as_rows(values), offsets.shape[0] - 1
    out, columns = offsets.new_zeros(total, *values.shape[1:]), tile(rows.shape[1], 16)
    grid.launch(
        _select, count * cdiv(rows.shape[1], columns),
        out, rows, rows.stride(0), offsets, ks, count, rows.shape[1],
        OP=op, DESCENDING=descending, ROWS=256 // columns, COLUMNS=columns,
    )  # fmt: skip
    return out


def segment_select(values: Tensor, offsets: Tensor, op: str, k: Tensor | None) -> Any:
    if op == "mode" or not takes(values) or values.shape[0] >= 2**31:
        return NotImplemented
    return _launch(op, offsets.shape[0] - 1, values, offsets, k, False)


def segment_topk(
    values: Tensor, offsets: Tensor, kept: Tensor, total: int, largest: bool, in_order: bool
) -> Any:
    if not takes(values) or values.shape[0] >= 2**31:
        return NotImplemented
    index = _launch("topk", total, values, offsets, kept, largest)
    if not in_order:
        return index
    owner = reference.as_column(reference.owners(kept, total), index.ndim)
    order = reference.segment_argsort(values.gather(0, offsets[owner] + index), kept, largest, True)
    return index.gather(0, kept[owner] + order)
