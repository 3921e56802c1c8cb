"""Pair ops: index ops over many small examples, and dense ops over buckets of the others.

A line is the pairs that one row of x has with all its example's rows of y.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nestvmap.kernels.on_torch.buckets import (
    Bucket,
    buckets,
    calls_pay,
    lengths_in,
    segments,
    select_rows,
)
from nestvmap.kernels.on_torch.segment import FLOATS, add_rows
from nestvmap.kernels.reference import (
    at_least_float,
    locate,
    minkowski_slopes,
    one_precision_up,
    owners,
)
from nestvmap.kernels.thresholds import CPU, thresholds_for
from nestvmap.kernels.transfer import host_lengths

__all__ = [
    "pair_compose",
    "pair_distance",
    "pair_matmul",
    "pair_minkowski",
    "pair_minkowski_backward",
    "pair_product",
    "pair_transpose",
]

_FEW_COLUMNS = 8
_EXACT = "donot_use_mm_for_euclid_dist"


def _rows(offsets: Tensor) -> int:
    return int(offsets[-1] if offsets.is_cpu else host_lengths(offsets).sum())


def _lines(x_offsets: Tensor, y_offsets: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets of the lines, and each pair's row of x and row of y."""
    owner = owners(x_offsets, _rows(x_offsets))
    lines = torch.constant_pad_nd(y_offsets.diff().index_select(0, owner).cumsum(0), (1, 0))
    dtype = torch.int32 if max(total, len(owner), _rows(y_offsets)) < 2**31 else torch.int64
    i, shift = owners(lines.to(dtype), total), y_offsets.index_select(0, owner).sub_(lines[:-1])
    j = shift.to(dtype).index_select(0, i).add_(torch.arange(total, dtype=dtype, device=i.device))
    return lines, i, j


def _pair_buckets(rows: Tensor, x_offsets: Tensor, y_offsets: Tensor) -> Iterator[Bucket]:
    _, heads, k = rows.shape
    return buckets(lambda n, m: heads * ((n + m) * k + n * m), x_offsets, y_offsets)


def _small_and_narrow(x: Tensor, x_offsets: Tensor, total: int) -> bool:
    limit = thresholds_for(x.device).narrow_pairs
    return x.shape[1] * x.shape[2] <= _FEW_COLUMNS and total <= limit * (x_offsets.shape[0] - 1)


def _by_columns(distance: bool, x: Tensor, y: Tensor, xo: Tensor, yo: Tensor, total: int) -> Tensor:
    """Sums over K of products or squared differences, gathering one column at a time."""
    _, i, j = _lines(xo, yo, total)
    xs, ys = (at_least_float(rows).permute(1, 2, 0).contiguous() for rows in (x, y))
    out, a, b = xs.new_zeros(x.shape[1], total), xs.new_empty(total), xs.new_empty(total)
    for sums, x_columns, y_columns in zip(out, xs, ys):
        for x_column, y_column in zip(x_columns, y_columns):
            torch.index_select(x_column, 0, i, out=a)
            torch.index_select(y_column, 0, j, out=b)
            sums.addcmul_(*((a.sub_(b), a) if distance else (a, b)))
    return out.T


def _by_buckets(
    dense: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    xo: Tensor,
    yo: Tensor,
    po: Tensor,
    total: int,
) -> Tensor:
    """`dense` maps (..., n, K) and (..., m, K) to (..., n, m)."""
    out = x.new_empty(total + 1, x.shape[1])
    for bucket in _pair_buckets(x, xo, yo):
        a, b = bucket.rows(0).take(x), bucket.rows(1).take(y)
        bucket.pairs(po).put(out, dense(a.transpose(1, 2), b.transpose(1, 2)).permute(0, 2, 3, 1))
    return out[:-1]


def pair_product(x: Tensor, y: Tensor, xo: Tensor, yo: Tensor, po: Tensor, total: int) -> Tensor:
    if xo.shape[0] - 1 > CPU.few_calls and _small_and_narrow(x, xo, total):
        return _by_columns(False, x, y, xo, yo, total).to(x.dtype)
    # From a few hundred pairs on, indexing an example's result costs more than a call for it.
    if not calls_pay(xo, total * x.shape[1], CPU.product_pairs):
        return _by_buckets(lambda a, b: a @ b.mT, x, y, xo, yo, po, total)
    heads, ns, ms = x.shape[1], lengths_in(xo), lengths_in(yo)
    out = x.new_empty(heads, total)
    rows, columns = x.transpose(0, 1), y.permute(1, 2, 0)
    parts = out.split_with_sizes(lengths_in(po), 1), rows.split_with_sizes(ns, 1)
    for target, a, b, n, m in zip(*parts, columns.split_with_sizes(ms, 2), ns, ms):
        torch.bmm(a, b, out=target.view(heads, n, m))
    return out.T


def _distances(a: Tensor, b: Tensor) -> Tensor:
    a, b = at_least_float(a), at_least_float(b)
    if a.shape[-1] > 16 and a.dtype == torch.float32 and a.is_cpu:
        # |a|^2 + |b|^2 - 2ab is a GEMM. In float64 it fails only for very close or infinite
        # points, and those pairs are done again directly.
        wide_a, wide_b = a.double(), b.double()
        norms = wide_a.square().sum(-1)[..., None] + wide_b.square().sum(-1)[..., None, :]
        squares = norms.sub(wide_a @ wide_b.mT, alpha=2)
        example, head, i, j = (squares >= norms.mul_(1e-7)).logical_not_().nonzero().unbind(1)
        if i.shape[0] * a.shape[-1] <= 4 * squares.numel():
            again = wide_a[example, head, i] - wide_b[example, head, j]
            squares[example, head, i, j] = again.square().sum(1)
            return squares.sqrt_()
    return torch.cdist(a, b, compute_mode=_EXACT)


def pair_distance(x: Tensor, y: Tensor, xo: Tensor, yo: Tensor, po: Tensor, total: int) -> Tensor:
    if _small_and_narrow(x, xo, total):
        return _by_columns(True, x, y, xo, yo, total).sqrt_().to(x.dtype)
    return _by_buckets(_distances, x, y, xo, yo, po, total)


def pair_minkowski(
    x: Tensor, y: Tensor, xo: Tensor, yo: Tensor, po: Tensor, total: int, p: float
) -> Tensor:
    dense = lambda a, b: torch.cdist(at_least_float(a), at_least_float(b), p, _EXACT)
    return _by_buckets(dense, x, y, xo, yo, po, total)


def pair_minkowski_backward(
    grad: Tensor,
    found: Tensor,
    x: Tensor,
    y: Tensor,
    xo: Tensor,
    yo: Tensor,
    po: Tensor,
    *rest: Any,
) -> Tensor:
    (p, transposed), out = rest, x.new_zeros(x.shape[0] + 1, *x.shape[1:])
    limit = thresholds_for(x.device).bucket_elements
    for bucket in _pair_buckets(x, xo, yo):
        rows, others, pairs = bucket.rows(0), bucket.rows(1), bucket.pairs(po, transposed)
        a, b = rows.take(x), others.take(y)[:, None]
        g, d = (pairs.take(t).transpose(1, 1 + transposed)[..., None] for t in (grad, found))
        step, sums = max(limit // b.numel(), 1), []
        for points, weights, distances in zip(*(t.split(step, 1) for t in (a, g, d))):
            slopes = minkowski_slopes(points[:, :, None] - b, distances, p)
            sums.append(slopes.mul_(weights).sum(2))
        rows.put(out, torch.cat(sums, 1))
    return out[:-1]


def _by_lines(p: Tensor, y: Tensor, origin: Tensor | None, xo: Tensor, yo: Tensor) -> Tensor:
    """Each row of `p @ y` as a weighted sum of rows of y."""
    lines, i, j = _lines(xo, yo, p.shape[0])

    def head(h: int) -> Tensor:
        if origin is None:
            return add_rows(y[:, h], lines, p[:, h], j)
        gaps = select_rows(y[:, h].contiguous(), j).sub_(select_rows(origin[:, h].contiguous(), i))
        return add_rows(gaps, lines, p[:, h])

    return torch.stack([head(h) for h in range(y.shape[1])], 1)


def pair_matmul(
    p: Tensor,
    y: Tensor,
    origin: Tensor | None,
    x_offsets: Tensor,
    y_offsets: Tensor,
    pair_offsets: Tensor,
    total: int,
    transposed: bool,
) -> Tensor:
    small = p.shape[0] * y.shape[2] <= CPU.pair_matmul_multiplications * (x_offsets.shape[0] - 1)
    if small and y.is_cpu and y.dtype in FLOATS and (origin is None or y.shape[2] <= _FEW_COLUMNS):
        p = pair_transpose(p, y_offsets, x_offsets, pair_offsets) if transposed else p
        return _by_lines(p.float(), y.float(), origin, x_offsets, y_offsets).to(y.dtype)
    out = y.new_zeros(total + 1, *y.shape[1:])
    for bucket in _pair_buckets(y, x_offsets, y_offsets):
        rows, b = bucket.rows(0), bucket.rows(1).take(y).transpose(1, 2)
        a = bucket.pairs(pair_offsets, transposed).take(p).permute(0, 3, 1, 2)
        a = a.mT if transposed else a
        if origin is None:
            result = a @ b
        else:  # the two terms nearly cancel for close points
            a = one_precision_up(a)
            result = a @ one_precision_up(b) - a.sum(3, keepdim=True) * rows.take(origin).transpose(
                1, 2
            )
        rows.put(out, result.transpose(1, 2))
    return out[:-1]


def pair_compose(a: Tensor, b: Tensor, no: Tensor, mo: Tensor, ko: Tensor, *rest: Any) -> Tensor:
    (ao, bo, po, total, triples), heads = rest, a.shape[1]
    if calls_pay(no, triples * heads, CPU.matmul_multiplications):
        out = a.new_empty(heads, total)
        parts = (x.split_with_sizes(lengths_in(o), 1) for x, o in ((a.T, ao), (b.T, bo), (out, po)))
        for p, q, target, n, m, k in zip(*parts, *map(lengths_in, (no, mo, ko))):
            torch.bmm(p.view(heads, n, m), q.view(heads, m, k), out=target.view(heads, n, k))
        return out.T
    out = a.new_zeros(total + 1, heads)
    for bucket in buckets(lambda n, m, k: heads * (n * m + m * k + n * k), no, mo, ko):
        p, q = bucket.window(ao, (0, 1)).take(a), bucket.window(bo, (1, 2)).take(b)
        product = p.movedim(3, 1) @ q.movedim(3, 1)
        bucket.window(po, (0, 2)).put(out, product.movedim(1, 3))
    return out[:-1]


def pair_transpose(p: Tensor, x_offsets: Tensor, y_offsets: Tensor, pair_offsets: Tensor) -> Tensor:
    if calls_pay(x_offsets, p.shape[0], CPU.product_pairs * 4):
        out, rest = p.new_empty(p.shape), p.shape[1:]
        parts = segments(out, pair_offsets), segments(p, pair_offsets)
        for target, part, n, m in zip(*parts, lengths_in(x_offsets), lengths_in(y_offsets)):
            target.view(m, n, *rest).copy_(part.view(n, m, *rest).transpose(0, 1))
        return out
    # Each row of y has one line of n entries in the result. Along it the source advances by m.
    owner, column = locate(y_offsets, _rows(y_offsets))
    lengths, step = x_offsets.diff()[owner], y_offsets.diff()[owner]
    lines = torch.constant_pad_nd(lengths.cumsum(0), (1, 0))
    line, start = owners(lines, p.shape[0]), pair_offsets[owner] + column - lines[:-1] * step
    source = torch.arange(p.shape[0], device=p.device).mul_(step.index_select(0, line))
    return select_rows(p, source.add_(start.index_select(0, line)))
