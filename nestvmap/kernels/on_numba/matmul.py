"""Per-segment matrix products, read from the packed rows where they lie."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from nestvmap.kernels.on_numba.gemm import copy, dense, dots, fetch, flipped, gemm, rows_of
from nestvmap.kernels.on_numba.team import (
    claim_rows,
    claim_scratch,
    claim_segments,
    kernel,
    launch,
    pending,
    strided,
    takes,
    unit_stride,
)
from nestvmap.kernels.on_torch.matmul import is_shared

__all__ = ["segment_matmul", "segment_outer"]

# A larger matrix does not stay in the L2 cache, and BLAS blocks for that.
_MAX_MATRIX = 1 << 16


@kernel
def _matmul(queue: Any, offsets: Any, out: Any, x: Any, w: Any, size: Any) -> None:
    heads, k, n = size
    scratch = claim_scratch(queue)
    while pending(queue):
        _, segments, low, high = claim_rows(queue, offsets)
        for s in segments:
            row, stop = max(offsets[s], low), min(offsets[s + 1], high)
            for h in range(heads if row < stop else 0):
                matrix = w[0] + s * w[1] + h * w[2], w[3], w[4]
                if matrix[2] != 1:
                    copy(dense(scratch, n), matrix, k, n, 1.0)
                    matrix = dense(scratch, n)
                gemm(rows_of(out, row, h), rows_of(x, row, h), matrix, (stop - row, n, k), False)


@kernel
def _row_dots(queue: Any, offsets: Any, out: int, x: Any, w: Any, size: Any) -> None:
    heads, k = size
    while pending(queue):
        _, segments, low, high = claim_rows(queue, offsets)
        for s in segments:
            row, stop = max(offsets[s], low), min(offsets[s + 1], high)
            for h in range(heads):
                target = dense(out + row * heads + h, heads)
                dots(target, rows_of(x, row, h), rows_of(w, s, h)[0], stop - row, k)


@kernel
def _outer(queue: Any, offsets: Any, out: int, x: Any, y: Any, size: Any) -> None:
    heads, k, n = size
    while pending(queue):
        for s in claim_segments(queue, offsets)[1]:
            row, rows = offsets[s], offsets[s + 1] - offsets[s]
            for h in range(heads):
                target = dense(out + (s * heads + h) * k * n, n)
                fetch(rows_of(x, row, h), rows, k)
                fetch(rows_of(y, row, h), rows, n)
                fetch(target, k, n)
                gemm(target, flipped(rows_of(x, row, h)), rows_of(y, row, h), (k, n, rows), False)


def segment_matmul(x: Tensor, w: Tensor, offsets: Tensor) -> Any:
    _, heads, k, n = w.shape
    if not takes(x, w) or is_shared(w) or k * n > _MAX_MATRIX:
        return NotImplemented
    out = x.new_empty(x.shape[0], heads, n)
    if n == 1:
        x, w = unit_stride(x), unit_stride(w[..., 0])
        launch(_row_dots, offsets, out.data_ptr() // 4, strided(x), strided(w), (heads, k))
    else:
        launch(_matmul, offsets, *map(strided, (out, x, w)), (heads, k, n), scratch=k * n)
    return out


def segment_outer(x: Tensor, y: Tensor, offsets: Tensor) -> Any:
    (_, heads, k), n = x.shape, y.shape[2]
    # With a vector on either side, embedding_bag runs as fast as memory allows.
    if not takes(x, y) or min(k, n) == 1 or k * n > _MAX_MATRIX:
        return NotImplemented
    y, out = unit_stride(y), x.new_empty(offsets.shape[0] - 1, heads, k, n)
    launch(_outer, offsets, out.data_ptr() // 4, strided(x), strided(y), (heads, k, n))
    return out
