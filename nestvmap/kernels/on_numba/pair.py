"""Pair ops as one small matrix product per example, with no padding and no index tensors."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from nestvmap.kernels.on_numba import simd
from nestvmap.kernels.on_numba.gemm import (
    Matrix,
    below,
    contract,
    copy,
    dense,
    flipped,
    rows_of,
)
from nestvmap.kernels.on_numba.simd import LANES
from nestvmap.kernels.on_numba.team import (
    claim_rows,
    claim_scratch,
    helper,
    kernel,
    launch,
    longest,
    pending,
    strided,
    takes,
    unit_stride,
)

__all__ = ["pair_compose", "pair_distance", "pair_matmul", "pair_product", "pair_transpose"]

ROWS = 32  # of a pair matrix, computed together
MAX_PANEL = 1 << 18  # elements of one example's y; more would not stay in the L2 cache
_MAX_MEAN_TRIPLES = 1 << 19  # multiplications for each example; from here on BLAS is faster


@helper
def matrix_of(p: Any, start: int, width: int, head: int) -> Matrix:
    """One head of the matrix that starts at entry `start` of a strided pair buffer."""
    return p[0] + start * p[1] + head * p[2], width * p[1], p[1]


@kernel
def _all_pairs(
    queue: Any, xo: Any, yo: Any, po: Any, tensors: Any, size: Any, squared: Any
) -> None:
    (out, x, y), (heads, k, mirrored) = tensors, size
    step = ROWS // 2 if mirrored else ROWS
    scratch = claim_scratch(queue)
    while pending(queue):
        _, segments, low, high = claim_rows(queue, xo)
        for s in segments:
            start, stop, m = max(xo[s], low), min(xo[s + 1], high), yo[s + 1] - yo[s]
            panel = dense(scratch, m)
            for h in range(heads if start < stop else 0):
                copy(panel, flipped(rows_of(y, yo[s], h)), k, m, 1.0)
                for row in range(start, stop, step):
                    n, top = min(step, stop - row), row - xo[s]
                    target = below(matrix_of(out, po[s], m, h), top)
                    block = target if heads == 1 else below(panel, k)
                    part = n, top + n if mirrored else m, k
                    contract((block, rows_of(x, row, h), panel, block), part, False, None, squared)
                    if mirrored:  # the columns above these rows
                        copy(dense(out[0] + po[s] + top, m), flipped(block), top, n, 1.0)
                    if squared is not None:
                        for i in range(0, n * m, LANES):
                            squares = simd.load(block[0] + i, n * m - i, simd.splat(0))
                            simd.store(block[0] + i, n * m - i, simd.sqrt(squares))
                    if heads > 1:
                        copy(target, block, n, m, 1.0)


@kernel
def _mix(queue: Any, xo: Any, yo: Any, po: Any, tensors: Any, options: Any, shifted: Any) -> None:
    (out, p, y, origin), (heads, k, transposed) = tensors, options
    while pending(queue):
        _, segments, low, high = claim_rows(queue, xo)
        for s in segments:
            row, n, m = max(xo[s], low), xo[s + 1] - xo[s], yo[s + 1] - yo[s]
            size = min(xo[s + 1], high) - row, k, m
            for h in range(heads):
                a = flipped(matrix_of(p, po[s], n, h)) if transposed else matrix_of(p, po[s], m, h)
                a, b = below(a, row - xo[s]), rows_of(y, yo[s], h)
                matrices = rows_of(out, row, h), a, b, rows_of(origin, row, h)
                contract(matrices, size, False, shifted, None)


@kernel
def _compose(queue: Any, no: Any, offsets: Any, tensors: Any, heads: int) -> None:
    """In `out` and `b`, the entries of each head are adjacent."""
    (mo, ko, ao, bo, po), (out, a, b) = offsets, tensors
    while pending(queue):
        _, segments, low, high = claim_rows(queue, no)
        for s in segments:
            row, m, k = max(no[s], low), mo[s + 1] - mo[s], ko[s + 1] - ko[s]
            size = min(no[s + 1], high) - row, k, m
            for h in range(heads):
                target = below(matrix_of(out, po[s], k, h), row - no[s])
                left = below(matrix_of(a, ao[s], m, h), row - no[s])
                contract((target, left, matrix_of(b, bo[s], k, h), target), size, False, None, None)


@kernel
def _transpose(queue: Any, yo: Any, xo: Any, po: Any, out: int, p: int, width: int) -> None:
    while pending(queue):
        _, segments, low, high = claim_rows(queue, yo)
        for s in segments:
            n, m = xo[s + 1] - xo[s], yo[s + 1] - yo[s]
            for j in range(max(low - yo[s], 0), min(high - yo[s], m)):
                target, source = out + (po[s] + j * n) * width, p + (po[s] + j) * width
                if width == 1:
                    for i in range(n):
                        simd.put(target + i, simd.get(source + i * m))
                else:
                    copy(dense(target, width), dense(source, m * width), n, width, 1.0)


def _pairwise(
    squared: bool | None, x: Tensor, y: Tensor, xo: Tensor, yo: Tensor, po: Tensor, total: int
) -> Any:
    _, heads, k = x.shape
    if not takes(x, y) or (m := longest(yo)) * k > MAX_PANEL:
        return NotImplemented
    out = x.new_empty(total, heads)
    tensors = strided(out), strided(x), strided(y)
    # Half of a Gram matrix is enough.
    mirrored = not squared and heads == 1 and tensors[1] == tensors[2] and xo.equal(yo)
    args = yo.numpy(), po.numpy(), tensors, (heads, k, int(mirrored)), squared
    launch(_all_pairs, xo, *args, scratch=m * (k + ROWS))
    return out


pair_product = partial(_pairwise, None)
pair_distance = partial(_pairwise, True)


def pair_matmul(
    p: Tensor,
    y: Tensor,
    origin: Tensor | None,
    x_offsets: Tensor,
    y_offsets: Tensor,
    pair_offsets: Tensor,
    total: int,
    transposed: bool,
) -> Any:
    _, heads, k = y.shape
    if not takes(p, y, origin) or longest(y_offsets) * k > MAX_PANEL:
        return NotImplemented
    y, out = unit_stride(y), y.new_empty(total, heads, k)
    origin, shifted = (out, None) if origin is None else (unit_stride(origin), True)
    args = tuple(map(strided, (out, p, y, origin))), (heads, k, int(transposed)), shifted
    launch(_mix, x_offsets, y_offsets.numpy(), pair_offsets.numpy(), *args)
    return out


def pair_compose(a: Tensor, b: Tensor, no: Tensor, *rest: Any) -> Any:
    *offsets, total, triples = rest
    if not takes(a, b) or triples > _MAX_MEAN_TRIPLES * (no.shape[0] - 1):
        return NotImplemented
    out, b = a.new_empty(a.shape[1], total).T, unit_stride(b.T).T
    tensors = tuple(map(strided, (out, a, b)))
    launch(_compose, no, tuple(each.numpy() for each in offsets), tensors, a.shape[1])
    return out


def pair_transpose(p: Tensor, x_offsets: Tensor, y_offsets: Tensor, pair_offsets: Tensor) -> Any:
    if not takes(p):
        return NotImplemented
    p, out = p.contiguous(), p.new_empty(p.shape)
    args = out.data_ptr() // 4, p.data_ptr() // 4, p.numel() // p.shape[0]
    launch(_transpose, y_offsets, x_offsets.numpy(), pair_offsets.numpy(), *args)
    return out
