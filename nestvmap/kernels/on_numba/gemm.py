"""Small matrix products. A matrix is (address, row stride, column stride)."""

from __future__ import annotations

from typing import Any

import numpy as np

from nestvmap.kernels.on_numba import simd
from nestvmap.kernels.on_numba.simd import (
    LANES,
    TILE,
    fma,
    get,
    load,
    put,
    splat,
    splat_like,
    store,
)
from nestvmap.kernels.on_numba.team import helper

Matrix = tuple[int, int, int]

# Terms per pass: a strip of b this deep stays in the L1 cache, and long sums lose fewer digits.
_DEPTH = 128
_LINE = 16  # elements in a cache line
_AHEAD = 1024  # elements; the processor's own prefetcher stops at the end of each page


@helper
def rows_of(x: Any, row: int, head: int) -> Matrix:
    """The matrix that starts at `x[row, head]` of a strided (T, H, K)."""
    return x[0] + row * x[1] + head * x[2], x[1], x[3]


@helper
def dense(address: int, row_stride: int) -> Any:
    return address, row_stride, np.int64(1)  # a literal would be a type of its own


@helper
def below(a: Matrix, rows: int) -> Matrix:
    return a[0] + rows * a[1], a[1], a[2]


@helper
def flipped(a: Matrix) -> Matrix:
    return a[0], a[2], a[1]


@helper
def pitch(columns: int) -> int:
    """A row stride for scratch: an odd number of vectors, which spreads rows over the cache."""
    return ((columns + LANES - 1) // LANES | 1) * LANES


@helper
def copy(out: Matrix, a: Matrix, rows: int, columns: int, factor: float) -> None:
    scale = splat(factor)
    if out[2] == 1 and a[2] == 1:
        for i in range(rows):
            for j in range(0, columns, LANES):
                row = load(a[0] + i * a[1] + j, columns - j, scale)
                store(out[0] + i * out[1] + j, columns - j, row * scale)
        return
    if out[2] == 1 and a[1] == 1 and min(rows, columns) >= TILE:
        for column in range(0, columns, TILE):
            for top in range(0, rows, TILE):
                i, j = min(top, rows - TILE), min(column, columns - TILE)  # the last tiles overlap
                simd.transpose(out[0] + i * out[1] + j, out[1], a[0] + i + j * a[2], a[2], factor)
        return
    for i in range(rows):
        for j in range(columns):
            value = get(a[0] + i * a[1] + j * a[2]) * simd.first_lane(scale)
            put(out[0] + i * out[1] + j * out[2], value)


@helper
def fetch(a: Matrix, rows: int, columns: int) -> None:
    """Start on the first rows' cache lines. `gemm` walks down columns and would wait for each."""
    for i in range(min(rows, _DEPTH)):
        for j in range(0, min(columns, _DEPTH), _LINE):
            simd.prefetch(a[0] + i * a[1] + j * a[2])


@helper
def clear(out: Matrix, rows: int, columns: int) -> None:
    for i in range(rows):
        for j in range(0, columns, LANES):
            store(out[0] + i * out[1] + j, columns - j, splat(0))


@helper
def _step(total: Any, a: int, b: Any, origin: Any, shifted: Any, squared: Any) -> Any:
    factor = splat_like(get(a), b)
    if squared is not None:
        return fma(factor - b, factor - b, total)
    if shifted is not None:
        return fma(factor, b - origin, total)
    return fma(factor, b, total)


@helper
def _strip(
    zero: Any, whole: Any, matrices: Any, size: Any, add: bool, shifted: Any, squared: Any
) -> None:
    """Columns that fit in a vector like `zero`, or fill it if `whole`, four rows at a time."""
    (out, a, b, origin), (rows, width, depth) = matrices, size
    for i in range(0, rows, 4):
        # Past the last row the tile repeats it.
        i1, i2, i3 = min(i + 1, rows - 1), min(i + 2, rows - 1), min(i + 3, rows - 1)
        c0 = c1 = c2 = c3 = o0 = o1 = o2 = o3 = zero
        if shifted is not None:
            o0 = load(origin[0] + i * origin[1], width, zero)
            o1 = load(origin[0] + i1 * origin[1], width, zero)
            o2 = load(origin[0] + i2 * origin[1], width, zero)
            o3 = load(origin[0] + i3 * origin[1], width, zero)
        for k in range(depth):
            at, column = b[0] + k * b[1], a[0] + k * a[2]
            row = load(at, width, zero) if whole is None else simd.load_whole(at, zero)
            c0 = _step(c0, column + i * a[1], row, o0, shifted, squared)
            c1 = _step(c1, column + i1 * a[1], row, o1, shifted, squared)
            c2 = _step(c2, column + i2 * a[1], row, o2, shifted, squared)
            c3 = _step(c3, column + i3 * a[1], row, o3, shifted, squared)
        if add:
            c0 = c0 + load(out[0] + i * out[1], width, zero)
            c1 = c1 + load(out[0] + i1 * out[1], width, zero)
            c2 = c2 + load(out[0] + i2 * out[1], width, zero)
            c3 = c3 + load(out[0] + i3 * out[1], width, zero)
        store(out[0] + i * out[1], width, c0)
        store(out[0] + i1 * out[1], width, c1)
        store(out[0] + i2 * out[1], width, c2)
        store(out[0] + i3 * out[1], width, c3)


@helper
def _right(a: Matrix, columns: int) -> Matrix:
    return a[0] + columns * a[2], a[1], a[2]


@helper
def contract(matrices: Any, size: Any, add: bool, shifted: Any, squared: Any) -> None:
    """`out[i, j] = sum(a[i, k] * b[k, j])`, or `+=` if `add`.

    `matrices` is (out, a, b, origin), all but `a` with adjacent columns, and `size` is (rows,
    columns, depth). The last two arguments are None or True, so that Numba compiles a version
    for each kind of term: `a * (b - origin[i, j])` if `shifted`, `(a - b) ** 2` if `squared`.
    """
    (out, a, b, origin), (rows, columns, depth) = matrices, size
    for k in range(0, max(depth, 1), _DEPTH):
        for j in range(0, columns, 2 * LANES):
            parts = _right(out, j), _right(a, k), _right(below(b, k), j), _right(origin, j)
            part = rows, columns - j, min(depth - k, _DEPTH)
            if columns - j >= 2 * LANES:
                _strip(simd.two_zeros(), True, parts, part, add or k > 0, shifted, squared)
            elif columns - j > LANES:
                _strip(simd.two_zeros(), None, parts, part, add or k > 0, shifted, squared)
            else:
                _strip(splat(0), None, parts, part, add or k > 0, shifted, squared)


@helper
def gemm(out: Matrix, a: Matrix, b: Matrix, size: Any, add: bool) -> None:
    contract((out, a, b, out), size, bool(add), None, None)


@helper
def dots(out: Matrix, a: Matrix, vector: int, rows: int, depth: int) -> None:
    """`out[i, 0] = sum(a[i, k] * vector[k])`, four rows at a time to hide the FMA's latency."""
    zero = splat(0)
    for i in range(0, rows, 4):
        i1, i2, i3 = min(i + 1, rows - 1), min(i + 2, rows - 1), min(i + 3, rows - 1)
        c0 = c1 = c2 = c3 = zero
        for k in range(0, depth, LANES):
            b, column, left = load(vector + k, depth - k, zero), a[0] + k, depth - k
            simd.prefetch(a[0] + i * a[1] + 4 * k + _AHEAD)
            simd.prefetch(a[0] + i * a[1] + 4 * k + _AHEAD + 2 * LANES)
            c0 = fma(load(column + i * a[1], left, zero), b, c0)
            c1 = fma(load(column + i1 * a[1], left, zero), b, c1)
            c2 = fma(load(column + i2 * a[1], left, zero), b, c2)
            c3 = fma(load(column + i3 * a[1], left, zero), b, c3)
        put(out[0] + i * out[1], simd.first_lane(simd.sum_across(c0)))
        put(out[0] + i1 * out[1], simd.first_lane(simd.sum_across(c1)))
        put(out[0] + i2 * out[1], simd.first_lane(simd.sum_across(c2)))
        put(out[0] + i3 * out[1], simd.first_lane(simd.sum_across(c3)))
