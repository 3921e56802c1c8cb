"""Segment reductions, softmax and scans.

A reduction takes two passes, so that no program has much more to do than another. The first
reduces every aligned chunk of rows that lies wholly inside one segment. The second gives a program
a few segments, each of which is the rows outside such chunks and the chunks' results. There are no
atomics, so results are deterministic.
"""

# mypy: allow-untyped-defs
from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nestvmap.kernels import reference
from nestvmap.kernels.on_triton import grid
from nestvmap.kernels.on_triton.grid import block_at, cdiv, extent, owners, program, takes, tile
from nestvmap.kernels.reference import rows_at

__all__ = [
    "segment_arg_extreme",
    "segment_arg_scan",
    "segment_cumsum",
    "segment_extreme",
    "segment_logsumexp",
    "segment_scan",
    "segment_softmax",
    "segment_sum",
    "segment_variance",
]

_CHUNK = 256
_SCAN_CHUNK = 1024
_INF = tl.constexpr(float("inf"))
_NO_ROW = tl.constexpr(1 << 62)
NAN_KEY = tl.constexpr(0x7FFFFFFF)

# A partial result is a value and an extra: the row for "argmax", and for "softmax" and "logsumexp"
# the sum of exp(x - value).


@triton.jit
def _finite_or_zero(x):
    return tl.where(tl.abs(x) == _INF, 0.0, x)


@triton.jit
def _merge(value, extra, other, other_extra, OP: tl.constexpr):
    if OP == "sum" or OP == "mean":
        merged = value + other
    else:
        wins = (other > value) | ((other != other) & (value == value))
        merged = tl.where(wins, other, value)
        if OP == "argmax":
            ties = (other == value) | ((other != other) & (value != value))
            extra = tl.where(wins | (ties & (other_extra < extra)), other_extra, extra)
        elif OP != "max":
            top = _finite_or_zero(merged)
            extra = extra * tl.exp(value - top) + other_extra * tl.exp(other - top)
    return merged, extra


@triton.jit
def _merge_rows(value, extra, OP: tl.constexpr):
    """(segments, rows, columns) -> (segments, columns)."""
    if OP == "sum" or OP == "mean":
        merged, extra = tl.sum(value, 1), tl.sum(extra, 1)
    else:
        is_nan = value != value  # tl.max skips these, and their sum is NaN or zero
        nans = tl.sum(tl.where(is_nan, value, 0.0), 1)
        merged = tl.where(nans != nans, nans, tl.max(tl.where(is_nan, -_INF, value), 1))
        if OP == "argmax":
            extra = tl.min(tl.where(is_nan | (value == merged[:, None, :]), extra, _NO_ROW), 1)
        else:
            extra = tl.sum(extra * tl.exp(value - _finite_or_zero(merged)[:, None, :]), 1)
    return merged, extra


@grid.kernel
def _reduce(
    out, out_extra, chunk_values, chunk_extras, values, row_stride, weights, offsets,
    count, first_pass, width, columns_per_weight, sign,
    OP: tl.constexpr, CHUNK: tl.constexpr,
    SEGMENTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    group, part = program(tl.cdiv(width, COLUMNS))
    items = group * SEGMENTS + tl.arange(0, SEGMENTS)
    if first_pass:
        start = items * CHUNK
        live = start + CHUNK <= tl.load(offsets + owners(offsets, count, start) + 1)
        length = tl.where(live, CHUNK, 0).to(tl.int64)
        chunks = tl.zeros_like(items)
    else:
        live = items < count
        start = tl.load(offsets + items, live, 0)
        length = tl.load(offsets + items + 1, live, 0) - start
        chunks = tl.maximum((start + length) // CHUNK - tl.cdiv(start, CHUNK), 0)
    first_chunk, loose = tl.cdiv(start, CHUNK), length - chunks * CHUNK

    columns = part * COLUMNS + tl.arange(0, COLUMNS)
    column, steps = columns[None, None, :], tl.arange(0, ROWS)[None, :, None]
    NOTHING: tl.constexpr = 0.0 if OP == "sum" or OP == "mean" else -_INF
    NO_EXTRA: tl.constexpr = _NO_ROW if OP == "argmax" else 0
    value = tl.full((SEGMENTS, ROWS, COLUMNS), NOTHING, tl.float32)
    extra = tl.full((SEGMENTS, ROWS, COLUMNS), NO_EXTRA, chunk_extras.dtype.element_ty)
    for done in range(0, tl.max(loose, 0).to(tl.int32), ROWS):
        row = start[:, None, None] + done + steps
        row += tl.where(row < first_chunk[:, None, None] * CHUNK, 0, chunks[:, None, None] * CHUNK)
        mask = (done + steps < loose[:, None, None]) & (column < width)
        x = tl.load(values + row * row_stride + column, mask).to(tl.float32) * sign
        if weights is not None:
            at = weights + row * (width // columns_per_weight) + column // columns_per_weight
            x *= tl.load(at, mask).to(tl.float32)
        own = tl.where(mask, row if OP == "argmax" else 1.0, NO_EXTRA)
        value, extra = _merge(value, extra, tl.where(mask, x, NOTHING), own, OP)
    for done in range(0, tl.max(chunks, 0).to(tl.int32), ROWS):
        place = (first_chunk[:, None, None] + done + steps) * width + column
        mask = (done + steps < chunks[:, None, None]) & (column < width)
        x = tl.load(chunk_values + place, mask, NOTHING)
        value, extra = _merge(value, extra, x, tl.load(chunk_extras + place, mask, NO_EXTRA), OP)
    result, result_extra = _merge_rows(value, extra, OP)

    where, stored = items[:, None] * width + columns[None, :], live[:, None] & (columns < width)
    if first_pass:
        tl.store(chunk_values + where, result, stored)
        tl.store(chunk_extras + where, result_extra, stored)
    else:
        if OP == "mean":
            result = result / length[:, None].to(tl.float32)
        elif OP == "logsumexp":
            result = tl.where(tl.abs(result) == _INF, result, result + tl.log(result_extra))
        elif OP == "argmax":
            index = tl.where(length[:, None] > 0, result_extra - start[:, None], 0)
            tl.store(out_extra + where, index, stored)
        elif OP == "softmax":  # an infinite maximum makes every row NaN
            tl.store(out_extra + where, result_extra + (result - result), stored)
        tl.store(out + where, result * sign, stored)


def as_rows(values: Tensor) -> Tensor:
    """(T, *F) -> (T, C) with adjacent columns."""
    rows = values.reshape(values.shape[0], -1)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def reduce(
    op: str, values: Tensor, offsets: Tensor, largest: bool = True, weights: Tensor | None = None
) -> Any:
    """The value and extra of each segment. `weights (T, H)` multiply `values (T, H, N)`."""
    rows, count = as_rows(values), offsets.shape[0] - 1
    (total, width), extra_dtype = rows.shape, torch.int64 if op == "argmax" else torch.float32
    shape, chunks = (count, *values.shape[1:]), total // _CHUNK
    out = rows.new_empty(shape, dtype=torch.float32 if op == "softmax" else rows.dtype)
    extra = rows.new_empty(shape, dtype=extra_dtype) if op in ("argmax", "softmax") else None
    partial = [rows.new_empty(chunks + 1, width, dtype=t) for t in (torch.float32, extra_dtype)]
    columns = tile(width, 64)
    height = 32 if columns <= 2 else 16
    segments = max(512 // (height * columns), 1)
    for first_pass, items in ((1, chunks), (0, count)):
        if items:
            grid.launch(
                _reduce, cdiv(items, segments) * cdiv(width, columns),
                out, extra, *partial, rows, rows.stride(0), weights, offsets,
                count, first_pass, width, 1 if weights is None else values.shape[-1],
                1.0 if largest else -1.0,
                OP=op, CHUNK=_CHUNK, SEGMENTS=segments, ROWS=height, COLUMNS=columns,
            )  # fmt: skip
    return out if extra is None else (out, extra)


def segment_sum(values: Tensor, offsets: Tensor, mean: bool) -> Any:
    return reduce("mean" if mean else "sum", values, offsets) if takes(values) else NotImplemented


def segment_variance(values: Tensor, offsets: Tensor, correction: float, root: bool) -> Any:
    if not takes(values):
        return NotImplemented
    return reference.segment_variance(values, offsets, correction, root, Tensor.float, segment_sum)


def segment_logsumexp(values: Tensor, offsets: Tensor) -> Any:
    return reduce("logsumexp", values, offsets) if takes(values) else NotImplemented


def segment_extreme(values: Tensor, offsets: Tensor, largest: bool) -> Any:
    return reduce("max", values, offsets, largest) if takes(values) else NotImplemented


def segment_arg_extreme(values: Tensor, offsets: Tensor, largest: bool) -> Any:
    return reduce("argmax", values, offsets, largest) if takes(values) else NotImplemented


@triton.jit
def flat_tile(total, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows and columns of a (total, width), and which of them exist."""
    block, part = program(tl.cdiv(width, COLUMNS))
    rows, columns = block * ROWS + tl.arange(0, ROWS), part * COLUMNS + tl.arange(0, COLUMNS)
    return rows, columns[None, :], (rows[:, None] < total) & (columns[None, :] < width)


def launch_flat(compiled: Any, out: Tensor, total: int, *args: Any, **options: Any) -> Tensor:
    """Launch a kernel of `(out, total, width, ...)` that starts with `flat_tile`."""
    width = out.numel() // total
    columns = tile(width, 128)
    rows = min(2048 // columns, 512)
    programs = cdiv(total, rows) * cdiv(width, columns)
    grid.launch(compiled, programs, out, total, width, *args, ROWS=rows, COLUMNS=columns, **options)
    return out


@grid.kernel
def _normalise(
    out, total, width, values, row_stride, tops, masses, offsets, count,
    LOG: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = flat_tile(total, width, ROWS, COLUMNS)
    x = tl.load(values + rows[:, None] * row_stride + columns, mask).to(tl.float32)
    segment = owners(offsets, count, rows)[:, None] * width + columns
    x, mass = x - tl.load(tops + segment, mask), tl.load(masses + segment, mask, 1.0)
    result = x - tl.log(mass) if LOG else tl.exp(x) / mass
    tl.store(out + rows[:, None] * width + columns, result, mask)


def segment_softmax(values: Tensor, offsets: Tensor, log: bool) -> Any:
    if not takes(values):
        return NotImplemented
    rows = as_rows(values)
    args = rows, rows.stride(0), *reduce("softmax", rows, offsets), offsets, offsets.shape[0] - 1
    return launch_flat(_normalise, values.new_empty(values.shape), len(rows), *args, LOG=log)


@triton.jit
def order_key(x):
    """An int64 that fits 32 bits and sorts as the float32 does, with NaN last and one zero."""
    bits = x.to(tl.int32, bitcast=True)
    size = bits & NAN_KEY
    return tl.where(x != x, NAN_KEY, tl.where(bits < 0, -size, size)).to(tl.int64)


@triton.jit
def _multiply(a, b):
    return a * b


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def _log_add(a, b):
    top = tl.where((a > b) | (a != a), a, b)
    return top + tl.log(1 + tl.exp(tl.where(a == b, 0.0, -tl.abs(a - b))))


@triton.jit
def _join(a, b, OP: tl.constexpr):
    if OP == "cumsum":
        out = a + b
    elif OP == "cumprod":
        out = a * b
    elif OP == "logcumsumexp":
        out = _log_add(a, b)
    else:
        out = tl.maximum(a, b)
    return out


@triton.jit
def _join_rows(x, OP: tl.constexpr):
    """The running results down the rows, and the last of them."""
    if OP == "cumsum":
        running, last = tl.cumsum(x, 0), tl.sum(x, 0)
    elif OP == "cumprod":
        running, last = tl.cumprod(x, 0), tl.reduce(x, 0, _multiply)
    elif OP == "logcumsumexp":
        running, last = tl.associative_scan(x, 0, _log_add), tl.reduce(x, 0, _log_add)
    else:
        running, last = tl.associative_scan(x, 0, _larger), tl.max(x, 0)
    return running, last[None, :]


@grid.kernel
def _scan(
    out, sums, values, row_stride, offsets, count, first_pass, width,
    OP: tl.constexpr, NOTHING: tl.constexpr, REVERSE: tl.constexpr,
    CHUNK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The first pass joins each chunk that another follows. The second starts from those results.

    "cummax" and "cummin" take the maximum of integers that hold a value's key, then its position.
    """
    slot, part = program(tl.cdiv(width, COLUMNS))
    segment, first = block_at(offsets, count, slot, CHUNK)
    start, length = extent(offsets, segment)
    if first + first_pass * CHUNK >= length:
        return
    columns, steps = part * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, ROWS)[:, None]
    earlier = tl.where(first_pass != 0, 0, first // CHUNK).to(tl.int32)
    carry = tl.full((1, COLUMNS), NOTHING, sums.dtype.element_ty)
    for done in range(0, earlier, ROWS):
        mask = (done + steps < earlier) & (columns < width)
        at = sums + (slot - 1 - done - steps) * width + columns
        carry = _join(carry, _join_rows(tl.load(at, mask, NOTHING), OP)[1], OP)
    for done in range(0, tl.minimum(length - first, CHUNK).to(tl.int32), ROWS):
        position = first + done + steps
        mask = (position < length) & (columns < width)
        row = start + (length - 1 - position if REVERSE else position)
        x = tl.load(values + row * row_stride + columns, mask, 0.0).to(tl.float32)
        if OP == "cummax" or OP == "cummin":
            terms = order_key(x if OP == "cummax" else -x) << 32 | position
        else:
            terms = x
        running, last = _join_rows(tl.where(mask, terms, NOTHING), OP)
        if first_pass == 0:
            running = _join(carry, running, OP)
            if OP == "cummax" or OP == "cummin":
                running = running - (running >> 32 << 32)
            tl.store(out + row * width + columns, running, mask)
        carry = _join(carry, last, OP)
    if first_pass:
        tl.store(sums + slot * width + columns, carry, columns < width)


_NEUTRAL = {"cumsum": 0.0, "cumprod": 1.0, "logcumsumexp": -torch.inf}


def segment_scan(values: Tensor, offsets: Tensor, op: str, reverse: bool = False) -> Any:
    if not takes(values):
        return NotImplemented
    rows, indices = as_rows(values), op not in _NEUTRAL
    out, (total, width) = (offsets if indices else values).new_empty(values.shape), rows.shape
    slots, columns = grid.slots(offsets, total, _SCAN_CHUNK), tile(width, 32 if indices else 64)
    sums = rows.new_empty(slots, width, dtype=torch.int64 if indices else torch.float32)
    for first_pass in (1, 0) if total > _SCAN_CHUNK else (0,):
        grid.launch(
            _scan, slots * cdiv(width, columns),
            out, sums, rows, rows.stride(0), offsets, offsets.shape[0] - 1, first_pass, width,
            OP=op, NOTHING=_NEUTRAL.get(op, 1 - 2**63), REVERSE=reverse,
            CHUNK=_SCAN_CHUNK, ROWS=32 if columns > 4 else 64, COLUMNS=columns,
            num_warps=4 if columns > 16 else 1,
        )  # fmt: skip
    return out


def segment_cumsum(values: Tensor, offsets: Tensor, reverse: bool) -> Any:
    return segment_scan(values, offsets, "cumsum", reverse)


def segment_arg_scan(values: Tensor, offsets: Tensor, largest: bool) -> Any:
    if values.shape[0] >= 2**32:
        return NotImplemented
    index = segment_scan(values, offsets, "cummax" if largest else "cummin")
    return index if index is NotImplemented else (values.gather(0, rows_at(index, offsets)), index)
