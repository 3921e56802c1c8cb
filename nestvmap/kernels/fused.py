"""Attention as `F.scaled_dot_product_attention` on padded buckets, under ordinary autograd.

This is for a device on which no packed kernel runs. It gets the fused kernel that the loop gets.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap.kernels.on_torch.buckets import buckets
from nestvmap.kernels.thresholds import ACCELERATOR, CUDA_GRID


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Any,
    offsets: tuple[Tensor, Tensor, Any],
    scale: float,
    causal: bool,
    dropout_p: float,
) -> Any:
    """`offsets` are those of the queries, the keys and the pairs. NotImplemented if none meet."""
    (total, heads, width), (q_offsets, k_offsets, pair_offsets) = q.shape, offsets
    square = q_offsets is k_offsets

    def footprint(n: int, m: int) -> int:
        """With the weights, as torch may have no fused kernel. Its batch dim has a limit too."""
        return max(heads * ((n + m) * width + n * m), ACCELERATOR.bucket_elements // CUDA_GRID + 1)

    # The kernels that take a mask do not take grouped heads.
    k, v = (
        x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v)
    )
    if bias is not None and bias.stride(1) == 0 and not bias.requires_grad:
        bias = bias[:, :1]
    results, places = [], []
    for bucket in buckets(footprint, q_offsets, k_offsets):
        queries: Any = bucket.rows(0)
        keys: Any = queries if square else bucket.rows(1)
        rows = queries.own_rows()
        columns = rows if square else keys.own_rows()
        # Under a causal mask, only queries that are padding would see keys that are.
        mask = None if causal and square and bias is None else ~keys.padding[:, None, None]
        if mask is not None and causal:
            mask = mask.expand(-1, 1, queries.shape[1], -1).tril()
        if mask is not None and bias is not None:
            pairs: Any = bucket.pairs(pair_offsets)
            added = _padded(bias, pairs.own_rows()).masked_fill(pairs.padding[..., None], 0)
            mask = added.permute(0, 3, 1, 2).to(q.dtype).where(mask, -torch.inf).contiguous()
        a, b, c = (_padded(*x).transpose(1, 2) for x in ((q, rows), (k, columns), (v, columns)))
        c = c.masked_fill(keys.padding[:, None, :, None], 0)  # 0 * inf is NaN
        is_causal = causal and mask is None
        out = F.scaled_dot_product_attention(a, b, c, mask, dropout_p, is_causal, scale=scale)
        results.append(out.transpose(1, 2).flatten(0, 1))
        places.append(rows.masked_fill(queries.padding, total).flatten())
    if not results:
        return NotImplemented
    result, place = (x[0] if len(x) == 1 else torch.cat(x) for x in (results, places))
    return result.new_zeros(total + 1, *result.shape[1:]).index_copy(0, place, result)[:total]


def _padded(values: Tensor, rows: Tensor) -> Tensor:
    return values.index_select(0, rows.flatten()).unflatten(0, rows.shape)
