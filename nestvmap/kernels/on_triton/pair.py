"""Pair ops, a tile of one example's matrix at a time."""

# mypy: allow-untyped-defs
from __future__ import annotations

import math
from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nestvmap.kernels.on_triton import grid
from nestvmap.kernels.on_triton.grid import (
    block_at,
    cdiv,
    extent,
    load_rows,
    program,
    split,
    store_rows,
    strided,
    takes,
    tile,
)

__all__ = [
    "pair_distance",
    "pair_matmul",
    "pair_minkowski",
    "pair_minkowski_backward",
    "pair_product",
]

_SIDE = 32
_NORMS = {0: "count", 1: "sum", math.inf: "max"}  # any other p is "power"


@triton.jit
def _power(x, p):
    """For x that is not negative, and 0 for 0."""
    return tl.where(x == 0, 0.0, tl.exp(p * tl.log(tl.where(x == 0, 1.0, x))))


@triton.jit
def _with_gap(total, gap, p, OP: tl.constexpr):
    if OP == "euclid":
        total += gap * gap
    elif OP == "count":
        total += tl.where(gap != gap, gap, (gap != 0).to(tl.float32))
    elif OP == "max":  # as in `cdist`, a NaN is passed over
        total = tl.where(tl.abs(gap) > total, tl.abs(gap), total)
    else:
        total += tl.abs(gap) if OP == "sum" else _power(tl.abs(gap), p)
    return total


@triton.jit
def _first_slot(x_offsets, y_offsets, pair_offsets, example, SIDE: tl.constexpr):
    """Slots for tiles: an (n, m) matrix has at most nm / SIDE^2 + n / SIDE + m / SIDE + 1."""
    edges = tl.load(x_offsets + example) // SIDE + tl.load(y_offsets + example) // SIDE
    return tl.load(pair_offsets + example) // (SIDE * SIDE) + edges + example


@grid.kernel
def _all_pairs(
    out, x, y, x_offsets, y_offsets, pair_offsets, count, heads, k, p,
    OP: tl.constexpr, SIDE: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    slot, head = program(heads)
    example = slot * 0
    while count > 1:
        middle = example + count // 2
        reached = _first_slot(x_offsets, y_offsets, pair_offsets, middle, SIDE) <= slot
        example = tl.where(reached, middle, example)
        count -= count // 2
    slot -= _first_slot(x_offsets, y_offsets, pair_offsets, example, SIDE)
    x_start, n = extent(x_offsets, example)
    y_start, m = extent(y_offsets, example)
    if slot >= tl.cdiv(n, SIDE) * tl.cdiv(m, SIDE):
        return
    down, across = split(slot, tl.cdiv(m, SIDE))
    i, j = down * SIDE + tl.arange(0, SIDE), across * SIDE + tl.arange(0, SIDE)
    result = tl.zeros((SIDE, SIDE), tl.float32)
    for done in range(0, k, K):
        inner = done + tl.arange(0, K)
        a = load_rows(x, x_start, head, i, n, inner, k)
        b = load_rows(y, y_start, head, j, m, inner, k)
        if OP != "product":  # from differences, which keep the digits of close points
            result = _with_gap(result, a.to(tl.float32) - tl.trans(b).to(tl.float32), p, OP)
        else:
            result = tl.dot(a, tl.trans(b), result, input_precision=PRECISION)
    pairs = tl.load(pair_offsets + example) + i[:, None] * m + j[None, :]
    if OP == "euclid":
        result = tl.sqrt_rn(result)
    elif OP == "power":
        result = _power(result, 1 / p)
    tl.store(out + pairs * heads + head, result, (i[:, None] < n) & (j[None, :] < m))


def _pairwise(
    op: str, x: Tensor, y: Tensor, xo: Tensor, yo: Tensor, po: Tensor, total: int, p: float = 2.0
) -> Any:
    if not takes(x, y):
        return NotImplemented
    (_, heads, k), count = x.shape, xo.shape[0] - 1
    slots = total // _SIDE**2 + x.shape[0] // _SIDE + y.shape[0] // _SIDE + count
    out = x.new_empty(total, heads)
    grid.launch(
        _all_pairs, slots * heads, out, strided(x), strided(y), xo, yo, po, count, heads, k, p,
        OP=op, SIDE=_SIDE, K=tile(k, 32, 16) if op == "product" else 1,
        PRECISION=grid.precision(),
    )  # fmt: skip
    return out


pair_product = partial(_pairwise, "product")
pair_distance = partial(_pairwise, "euclid")


def pair_minkowski(*args: Any) -> Any:
    return _pairwise(_NORMS.get(args[-1], "power"), *args)


@grid.kernel
def _pull(
    out, grad, distances, x, y, x_offsets, y_offsets, pair_offsets, count, heads, k, p,
    OP: tl.constexpr, TRANSPOSED: tl.constexpr, SIDE: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    item, part = program(tl.cdiv(k, K))
    slot, head = split(item, heads)
    example, first = block_at(x_offsets, count, slot, SIDE)
    x_start, n = extent(x_offsets, example)
    if first >= n:
        return
    y_start, m = extent(y_offsets, example)
    i, columns = first + tl.arange(0, SIDE), part * K + tl.arange(0, K)
    points = load_rows(x, x_start, head, i, n, columns, k).to(tl.float32)
    result = tl.zeros((SIDE, K), tl.float32)
    for j in range(0, m):
        pair = tl.load(pair_offsets + example) + (j * n + i if TRANSPOSED else i * m + j)
        at = pair[:, None] * heads + head
        other = tl.load(y[0] + (y_start + j) * y[1] + head * y[2] + columns, columns < k, 0.0)
        gaps = points - other.to(tl.float32)[None, :]
        reach = tl.load(distances + at, i[:, None] < n, 0.0).to(tl.float32)
        slopes = (gaps > 0).to(tl.float32) - (gaps < 0).to(tl.float32)
        if OP == "max":
            slopes *= (tl.abs(gaps).to(out.dtype.element_ty) == reach).to(tl.float32)
        elif OP == "power":
            slopes *= _power(tl.abs(gaps) / tl.where(reach == 0, 1.0, reach), p - 1)
        result += tl.load(grad + at, i[:, None] < n, 0.0).to(tl.float32) * slopes
    store_rows(out, result, x_start, head, heads, i, n, columns, k)


def pair_minkowski_backward(grad: Tensor, found: Tensor, x: Tensor, y: Tensor, *rest: Any) -> Any:
    xo, yo, po, p, transposed = rest
    if not takes(grad, found, x, y):
        return NotImplemented
    if p == 0:
        return x.new_zeros(x.shape)
    (total, heads, k), out = x.shape, x.new_empty(x.shape)
    columns = tile(k, 16)  # wider tiles spill registers
    grid.launch(
        _pull, grid.slots(xo, total, _SIDE) * heads * cdiv(k, columns),
        out, grad.contiguous(), found.contiguous(), strided(x), strided(y),
        xo, yo, po, xo.shape[0] - 1, heads, k, p,
        OP=_NORMS.get(p, "power"), TRANSPOSED=transposed, SIDE=_SIDE, K=columns,
    )  # fmt: skip
    return out


@grid.kernel
def _mix(
    out, p, y, origin, x_offsets, y_offsets, pair_offsets, count, heads, k,
    TRANSPOSED: tl.constexpr, SIDE: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    item, part = program(tl.cdiv(k, K))
    slot, head = split(item, heads)
    example, first = block_at(x_offsets, count, slot, SIDE)
    x_start, n = extent(x_offsets, example)
    if first >= n:
        return
    y_start, m = extent(y_offsets, example)
    p += tl.load(pair_offsets + example) * heads + head
    i, columns = first + tl.arange(0, SIDE), part * K + tl.arange(0, K)
    result = tl.zeros((SIDE, K), tl.float32)
    if origin is not None:
        centre = load_rows(origin, x_start, head, i, n, columns, k).to(tl.float32)
    for done in range(0, m, SIDE):
        j = done + tl.arange(0, SIDE)
        pairs = j[None, :] * n + i[:, None] if TRANSPOSED else i[:, None] * m + j[None, :]
        a = tl.load(p + pairs * heads, (i[:, None] < n) & (j[None, :] < m), 0.0)
        b = load_rows(y, y_start, head, j, m, columns, k)
        if origin is None:
            result = tl.dot(a, b, result, input_precision=PRECISION)
        else:
            gaps = b.to(tl.float32)[None, :, :] - centre[:, None, :]
            terms = a.to(tl.float32)[:, :, None] * gaps
            result += tl.sum(tl.where(j[None, :, None] < m, terms, 0.0), 1)
    store_rows(out, result, x_start, head, heads, i, n, columns, k)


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
    if not takes(p, y, origin):
        return NotImplemented
    (_, heads, k), out = y.shape, y.new_empty(total, *y.shape[1:])
    side, columns = (_SIDE, tile(k, 64, 16)) if origin is None else (16, tile(k, 16))
    grid.launch(
        _mix, grid.slots(x_offsets, total, side) * heads * cdiv(k, columns),
        out, p.contiguous(), strided(y), None if origin is None else strided(origin),
        x_offsets, y_offsets, pair_offsets, x_offsets.shape[0] - 1, heads, k,
        TRANSPOSED=transposed, SIDE=side, K=columns, PRECISION=grid.precision(),
    )  # fmt: skip
    return out
