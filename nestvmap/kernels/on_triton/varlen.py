"""torch's own variable-length flash attention, for the long half-precision batches it suits.

These are the ops beneath `varlen_attn`. That function may choose cuDNN instead, which builds and
keeps a graph for every new total and longest length.
"""

from __future__ import annotations

import torch
from torch import Tensor

from nestvmap._compat import _torch

# Its query blocks have 128 rows, which shorter examples leave mostly empty.
_MIN_MEAN_LENGTH = 128


def suits(
    q: Tensor,
    v: Tensor,
    bias: Tensor | None,
    q_offsets: Tensor,
    k_offsets: Tensor,
    longest: int | None,
) -> bool:
    """Only self-attention: with unequal lengths its causal mask starts from the other corner."""
    return (
        q.is_cuda
        and q.dtype != torch.float32
        and bias is None
        and longest is not None
        and q_offsets is k_offsets
        and q.shape == v.shape
        and q.shape[2] % 8 == 0
        and q.shape[2] <= 128
        and _MIN_MEAN_LENGTH * (q_offsets.shape[0] - 1) <= q.shape[0] < 2**31
        and q_offsets.shape[0] < 2**16
    )


def _aligned(x: Tensor) -> Tensor:
    """It reads 16 bytes at a time."""
    fits = x.stride(2) == 1 and all(n % 8 == 0 for n in (x.storage_offset(), *x.stride()[:2]))
    return x if fits and all(x.stride()) else x.clone(memory_format=torch.contiguous_format)


def forward(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, scale: float, causal: bool, longest: int
) -> tuple[Tensor, Tensor]:
    bounds = offsets.int()
    out, lse, *_ = _torch.cuda_flash_attention(
        *map(_aligned, (q, k, v)), bounds, bounds, longest, longest, 0.0, causal, False, scale=scale
    )
    return out, torch.constant_pad_nd(lse.T[..., None], (0, 1))


def backward(
    tensors: tuple[Tensor, ...],
    stats: Tensor,
    offsets: Tensor,
    scale: float,
    causal: bool,
    longest: int,
) -> tuple[Tensor, ...]:
    """`tensors` are grad, q, k, v and out."""
    bounds, lse = offsets.int(), stats.sum(2).T.contiguous()
    no_dropout = offsets.new_zeros(2, dtype=torch.uint64)
    return _torch.cuda_flash_attention_backward(
        *map(_aligned, tensors),
        *(lse, bounds, bounds, longest, longest, 0.0, causal, no_dropout, no_dropout[:0]),
        scale=scale,
    )
