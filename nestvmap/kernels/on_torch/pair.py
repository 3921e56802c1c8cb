"""Pair ops as dense ops over buckets."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from nestvmap.kernels.on_torch.buckets import Bucket, buckets
from nestvmap.kernels.on_torch.segment import spread
from nestvmap.kernels.reference import at_least_float, locate, owners, widen

__all__ = ["pair_distance", "pair_matmul", "pair_product", "pair_transpose"]


def _pair_buckets(rows: Tensor, x_offsets: Tensor, y_offsets: Tensor) -> Iterator[Bucket]:
    _, heads, k = rows.shape
    return buckets(lambda n, m: heads * ((n + m) * k + n * m), x_offsets, y_offsets)


def _all_pairs(dense: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """The kernel for an op from (..., n, K) and (..., m, K) to (..., n, m)."""

    def kernel(
        x: Tensor, y: Tensor, x_offsets: Tensor, y_offsets: Tensor, pair_offsets: Tensor, total: int
    ) -> Tensor:
        out = x.new_empty(total + 1, x.shape[1])
        for bucket in _pair_buckets(x, x_offsets, y_offsets):
            a, b = bucket.rows(0).take(x), bucket.rows(1).take(y)
            result = dense(a.transpose(1, 2), b.transpose(1, 2))
            bucket.pairs(pair_offsets).put(out, result.permute(0, 2, 3, 1))
        return out[:-1]

    return kernel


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
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")


pair_product = _all_pairs(lambda a, b: a @ b.mT)
pair_distance = _all_pairs(_distances)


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
    out = y.new_zeros(total + 1, *y.shape[1:])
    for bucket in _pair_buckets(y, x_offsets, y_offsets):
        rows, b = bucket.rows(0), bucket.rows(1).take(y).transpose(1, 2)
        a = bucket.pairs(pair_offsets, transposed).take(p).permute(0, 3, 1, 2)
        a = a.mT if transposed else a
        if origin is None:
            result = a @ b
        else:  # the two terms nearly cancel for close points
            a = widen(a)
            result = a @ widen(b) - a.sum(3, keepdim=True) * rows.take(origin).transpose(1, 2)
        rows.put(out, result.transpose(1, 2))
    return out[:-1]


def pair_transpose(p: Tensor, x_offsets: Tensor, y_offsets: Tensor, pair_offsets: Tensor) -> Tensor:
    # Each row of y has one line of n entries in the result. Along it the source advances by m.
    owner, column = locate(y_offsets, int(y_offsets[-1]))
    lengths, step = x_offsets.diff()[owner], y_offsets.diff()[owner]
    lines = torch.constant_pad_nd(lengths.cumsum(0), (1, 0))
    line, start = owners(lines, p.shape[0]), pair_offsets[owner] + column - lines[:-1] * step
    source = torch.arange(p.shape[0], device=p.device).mul_(step.index_select(0, line))
    return spread(p, source.add_(start.index_select(0, line)))
