"""Per-segment matrix products. With a vector on one side they are bound by memory, not by `dot`."""

# mypy: allow-untyped-defs
from __future__ import annotations

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from nestvmap.kernels.on_torch.matmul import is_shared
from nestvmap.kernels.on_triton import grid
from nestvmap.kernels.on_triton.grid import (
    block_at,
    cdiv,
    extent,
    load_rows,
    owners,
    program,
    split,
    store_rows,
    strided,
    takes,
    tile,
)
from nestvmap.kernels.on_triton.segment import flat_tile, launch_flat, reduce

__all__ = ["segment_matmul", "segment_outer"]

_CHUNK = 1024


@grid.kernel
def _matmul(
    out, x, w, w_strides, offsets, count, heads, k, n,
    ROWS: tl.constexpr, K: tl.constexpr, N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    item, part = program(tl.cdiv(n, N))
    slot, head = split(item, heads)
    segment, first = block_at(offsets, count, slot, ROWS)
    start, length = extent(offsets, segment)
    if first >= length:
        return
    rows, columns = first + tl.arange(0, ROWS), part * N + tl.arange(0, N)
    w += segment * w_strides[0] + head * w_strides[1] + columns[None, :] * w_strides[3]
    result = tl.zeros((ROWS, N), tl.float32)
    for done in range(0, k, K):
        inner = done + tl.arange(0, K)
        mask = (inner[:, None] < k) & (columns[None, :] < n)
        matrix = tl.load(w + inner[:, None].to(tl.int64) * w_strides[2], mask, 0.0)
        block = load_rows(x, start, head, rows, length, inner, k)
        result = tl.dot(block, matrix, result, input_precision=PRECISION)
    store_rows(out, result, start, head, heads, rows, length, columns, n)


@grid.kernel
def _row_dots(out, x, w, offsets, count, total, heads, k, ROWS: tl.constexpr, K: tl.constexpr):
    block, head = program(heads)
    rows = block * ROWS + tl.arange(0, ROWS)
    segments, result = owners(offsets, count, rows), tl.zeros((ROWS, K), tl.float32)
    for done in range(0, k, K):
        inner = done + tl.arange(0, K)
        vectors = load_rows(w, 0, head, segments, count, inner, k).to(tl.float32)
        result += load_rows(x, 0, head, rows, total, inner, k).to(tl.float32) * vectors
    tl.store(out + rows * heads + head, tl.sum(result, 1), rows < total)


@grid.kernel
def _scale(out, total, width, x, w, offsets, count, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns, mask = flat_tile(total, width, ROWS, COLUMNS)
    factors = tl.load(x + rows[:, None] * (width // n) + columns // n, mask).to(tl.float32)
    vectors = tl.load(w + owners(offsets, count, rows)[:, None] * width + columns, mask)
    tl.store(out + rows[:, None] * width + columns, factors * vectors.to(tl.float32), mask)


def segment_matmul(x: Tensor, w: Tensor, offsets: Tensor) -> Any:
    if not takes(x, w) or is_shared(w):
        return NotImplemented
    total, (count, heads, k, n) = x.shape[0], w.shape
    out = x.new_empty(total, heads, n)
    if k == 1:
        return launch_flat(_scale, out, total, x.contiguous(), w.contiguous(), offsets, count, n)
    if n == 1:
        rows = min(1024 // tile(k, 128), 256)
        args = strided(x), strided(w[..., 0]), offsets, count, total, heads, k
        grid.launch(_row_dots, cdiv(total, rows) * heads, out, *args, ROWS=rows, K=tile(k, 128))
        return out
    rows, columns = (32, tile(n, 64, 16)) if x.dtype == torch.float32 else (64, tile(n, 128, 16))
    grid.launch(
        _matmul, grid.slots(offsets, total, rows) * heads * cdiv(n, columns),
        out, strided(x), w, w.stride(), offsets, count, heads, k, n,
        ROWS=rows, K=tile(k, rows, 16), N=columns, PRECISION=grid.precision(),
    )  # fmt: skip
    return out


@grid.kernel
def _outer(
    out, partial, x, y, offsets, count, first_pass, heads, k, n,
    CHUNK: tl.constexpr, ROWS: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Two passes, as a segment reduction takes."""
    item, part = program(tl.cdiv(k, K) * tl.cdiv(n, N))
    item, head = split(item, heads)
    if first_pass:
        start, length, chunks = item * CHUNK, item * 0 + CHUNK, item * 0
        segment = tl.max(owners(offsets, count, start + tl.zeros((2,), tl.int64)), 0)
        live = start + CHUNK <= tl.load(offsets + segment + 1)
    else:
        start, length = extent(offsets, item)
        chunks = tl.maximum((start + length) // CHUNK - tl.cdiv(start, CHUNK), 0)
        live = length >= 0
    if not live:
        return
    first_chunk = tl.cdiv(start, CHUNK)
    down, across = split(part, tl.cdiv(n, N))
    inner, columns = down * K + tl.arange(0, K), across * N + tl.arange(0, N)
    result = tl.zeros((K, N), tl.float32)
    for done in range(0, (length - chunks * CHUNK).to(tl.int32), ROWS):
        rows = done + tl.arange(0, ROWS)
        rows += tl.where(start + rows < first_chunk * CHUNK, 0, chunks * CHUNK)
        a = load_rows(x, start, head, rows, length, inner, k)
        b = load_rows(y, start, head, rows, length, columns, n)
        result = tl.dot(tl.trans(a), b, result, input_precision=PRECISION)
    place = (head * k + inner[:, None]) * n + columns[None, :]
    mask = (inner[:, None] < k) & (columns[None, :] < n)
    for done in range(0, chunks.to(tl.int32)):
        result += tl.load(partial + (first_chunk + done) * heads * k * n + place, mask, 0.0)
    if first_pass:
        tl.store(partial + item * heads * k * n + place, result, mask)
    else:
        tl.store(out + item * heads * k * n + place, result, mask)


def segment_outer(x: Tensor, y: Tensor, offsets: Tensor) -> Any:
    if not takes(x, y):
        return NotImplemented
    (total, heads, k), n, count = x.shape, y.shape[2], offsets.shape[0] - 1
    if k == 1 or n == 1:
        weights, values = (x, y) if k == 1 else (y, x)
        return reduce("sum", values, offsets, weights=weights.contiguous()).view(-1, heads, k, n)
    out, chunks = x.new_empty(count, heads, k, n), total // _CHUNK
    partial = x.new_empty(chunks + 1, heads, k, n, dtype=torch.float32)
    operands, height, width = (strided(x), strided(y)), tile(k, 64, 16), tile(n, 64, 16)
    for first_pass, items in ((1, chunks), (0, count)):
        if items:
            grid.launch(
                _outer, items * heads * cdiv(k, height) * cdiv(n, width),
                out, partial, *operands, offsets, count, first_pass, heads, k, n,
                CHUNK=_CHUNK, ROWS=16 if x.dtype == torch.float32 else 32, K=height, N=width,
                PRECISION=grid.precision(),
            )  # fmt: skip
    return out
