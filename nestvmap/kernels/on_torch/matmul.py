"""Per-segment matrix products as batched products over buckets."""

from __future__ import annotations

import functools
import warnings

import torch
from torch import Tensor

from nestvmap.kernels.on_torch.buckets import buckets, copy_rows
from nestvmap.kernels.on_torch.segment import FLOATS, add_rows
from nestvmap.kernels.reference import at_least_float, owners
from nestvmap.kernels.thresholds import ACCELERATOR

__all__ = ["segment_matmul", "segment_outer"]

_SPARSE_DOTS = 1 << 16  # elements; more repay the sparse pattern of `_sampled_dots`
_IN_CACHE = 1 << 18  # elements of `x` that `_row_dots` takes at a time


def is_shared(w: Tensor) -> bool:
    """Whether every segment has the same matrix, so that one GEMM does the work."""
    return w.stride(0) == 0 or w.shape[0] == 1


def segment_matmul(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    (total, heads, k), n = x.shape, w.shape[3]
    if is_shared(w):
        if heads == 1:
            return torch.mm(x[:, 0], w[0, 0])[:, None]
        return torch.bmm(x.transpose(0, 1), w[0]).transpose(0, 1)
    if k == 1:
        return w[:, :, 0].contiguous().index_select(0, owners(offsets, total)).mul_(x)
    if n == heads == 1 and x.is_cpu and x.dtype == torch.float32 and x.numel() > _SPARSE_DOTS:
        return _sampled_dots(x[:, 0], w[:, 0, :, 0], offsets).view(total, 1, 1)
    if n == 1:
        return _row_dots(x, w[..., 0], owners(offsets, total))
    out = x.new_empty(total + 1, heads, n)
    for bucket in buckets(lambda rows: heads * (rows * (k + n) + k * n), offsets):
        rows = bucket.rows()
        product = rows.take(x).transpose(1, 2) @ w.index_select(0, bucket.members)
        rows.put(out, product.transpose(1, 2))
    return out[:-1]


@functools.cache
def _spend_sparse_warnings() -> None:
    """Torch warns once per process about the layout and its checks: no concern of the user's."""
    with warnings.catch_warnings(action="ignore"):
        _pattern(torch.arange(2, device="cpu"), 1)


def _pattern(offsets: Tensor, total: int) -> Tensor:
    """(segments, rows), with a zero wherever the row is in the segment."""
    zeros = torch.zeros(total, dtype=torch.float32, device="cpu")
    return torch.sparse_csr_tensor(
        offsets, torch.arange(total, device="cpu"), zeros, (offsets.shape[0] - 1, total),
        device="cpu", check_invariants=False,
    )  # fmt: skip


def _sampled_dots(x: Tensor, vectors: Tensor, offsets: Tensor) -> Tensor:
    """The entries of `vectors @ x.T` that pair a row with its own segment's vector."""
    _spend_sparse_warnings()
    pattern = _pattern(offsets, x.shape[0])
    return torch.sparse.sampled_addmm(pattern, vectors.detach(), x.detach().T).values().clone()


def _row_dots(x: Tensor, vectors: Tensor, owner: Tensor) -> Tensor:
    """Each row times its segment's vector, a cache's worth of rows at a time."""
    limit = _IN_CACHE if x.is_cpu else ACCELERATOR.bucket_elements
    vectors, step = at_least_float(vectors).contiguous(), max(limit // x[0].numel(), 1)
    out = vectors.new_empty(*x.shape[:2], 1)
    for rows, index, part in zip(x.split(step), owner.split(step), out.split(step)):
        torch.sum(vectors.index_select(0, index).mul_(rows), 2, keepdim=True, out=part)
    return out.to(x.dtype)


def segment_outer(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    (total, heads, k), n = x.shape, y.shape[2]
    shape = (offsets.shape[0] - 1, heads, k, n)
    if (k == 1 or n == 1) and x.is_cpu and x.dtype in FLOATS:
        weights, rows = (x.float(), y.float()) if k == 1 else (y.float(), x.float())
        if heads == 1:
            return add_rows(rows[:, 0], offsets, weights[:, 0, 0]).view(shape).to(x.dtype)
        return add_rows((rows * weights).reshape(total, -1), offsets).view(shape).to(x.dtype)
    out = x.new_zeros(shape)
    for bucket in buckets(lambda rows: heads * (rows * (k + n) + k * n), offsets):
        window = bucket.rows()
        product = window.take(x).permute(0, 2, 3, 1) @ window.take(y).transpose(1, 2)
        copy_rows(out, bucket.members, product)
    return out
