"""Distances for p = 1 and p = inf, and their gradient, with no buffer of differences."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from nestvmap.kernels.on_numba import simd
from nestvmap.kernels.on_numba.gemm import copy, dense, flipped, rows_of
from nestvmap.kernels.on_numba.pair import MAX_PANEL, matrix_of
from nestvmap.kernels.on_numba.simd import LANES, get, load, splat, store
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

__all__ = ["pair_minkowski", "pair_minkowski_backward"]


@helper
def _distances(point: int, columns: Any, count: int, k: int, largest: bool) -> Any:
    """From one point to the `count` points that are the columns of a matrix."""
    total = zero = splat(0)
    for c in range(k):
        gap = simd.magnitude(splat(get(point + c)) - load(columns[0] + c * columns[1], count, zero))
        total = simd.larger_number(total, gap) if largest else total + gap
    return total


@kernel
def _forward(queue: Any, xo: Any, yo: Any, po: Any, tensors: Any, size: Any, largest: bool) -> None:
    (out, x, y), (heads, k) = tensors, size
    scratch = claim_scratch(queue)
    while pending(queue):
        _, segments, low, high = claim_rows(queue, xo)
        for s in segments:
            start, stop, m = max(xo[s], low), min(xo[s + 1], high), yo[s + 1] - yo[s]
            for h in range(heads if start < stop else 0):
                copy(dense(scratch, m), flipped(rows_of(y, yo[s], h)), k, m, 1.0)
                for row in range(start, stop):
                    point = rows_of(x, row, h)[0]
                    line = out[0] + h * out[2] + po[s] + (row - xo[s]) * m
                    for j in range(0, m, LANES):
                        found = _distances(point, dense(scratch + j, m), m - j, k, largest)
                        store(line + j, m - j, found)


@kernel
def _backward(queue: Any, xo: Any, yo: Any, po: Any, tensors: Any, size: Any, flags: Any) -> None:
    (out, grad, found, x, y), (heads, k), (largest, transposed) = tensors, size, flags
    zero = splat(0)
    while pending(queue):
        _, segments, low, high = claim_rows(queue, xo)
        for s in segments:
            n, m = xo[s + 1] - xo[s], yo[s + 1] - yo[s]
            for h in range(heads):
                width, others = n if transposed else m, rows_of(y, yo[s], h)
                g, d = matrix_of(grad, po[s], width, h), matrix_of(found, po[s], width, h)
                g, d = (flipped(g), flipped(d)) if transposed else (g, d)
                for row in range(max(xo[s], low), min(xo[s + 1], high)):
                    i = row - xo[s]
                    for c in range(0, k, LANES):
                        point, total = load(rows_of(x, row, h)[0] + c, k - c, zero), zero
                        for j in range(m):
                            gap = point - load(others[0] + j * others[1] + c, k - c, zero)
                            slope = simd.sign(gap)
                            if largest:
                                reach = splat(get(d[0] + i * d[1] + j * d[2]))
                                miss = simd.sign(simd.magnitude(gap) - reach)
                                slope = slope * (splat(1) - simd.magnitude(miss))
                            weight = splat(get(g[0] + i * g[1] + j * g[2]))
                            total = simd.fma(weight, slope, total)
                        store(rows_of(out, row, h)[0] + c, k - c, total)


def pair_minkowski(
    x: Tensor, y: Tensor, xo: Tensor, yo: Tensor, po: Tensor, total: int, p: float
) -> Any:
    _, heads, k = x.shape
    if p not in (1, math.inf) or not takes(x, y) or (m := longest(yo)) * k > MAX_PANEL:
        return NotImplemented
    x, out = unit_stride(x), x.new_empty(heads, total).T
    args = yo.numpy(), po.numpy(), (strided(out), strided(x), strided(y)), (heads, k), p != 1
    launch(_forward, xo, *args, scratch=m * k)
    return out


def pair_minkowski_backward(
    grad: Tensor,
    found: Tensor,
    x: Tensor,
    y: Tensor,
    xo: Tensor,
    yo: Tensor,
    po: Tensor,
    *rest: Any,
) -> Any:
    p, transposed = rest
    if p not in (1, math.inf) or not takes(grad, found, x, y):
        return NotImplemented
    x, y, out = unit_stride(x), unit_stride(y), x.new_empty(x.shape)
    args = tuple(map(strided, (out, grad, found, x, y))), tuple(x.shape[1:]), (p != 1, transposed)
    launch(_backward, xo, yo.numpy(), po.numpy(), *args)
    return out
