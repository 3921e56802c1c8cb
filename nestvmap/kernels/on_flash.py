"""torch's own variable-length flash attention, for the long half-precision batches it suits.

These are the ops beneath `varlen_attn`. That function may choose cuDNN instead, which builds and
keeps a graph for every new total and longest length.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.kernels.thresholds import CUDA_GRID

# Its query blocks have 128 rows, which shorter examples leave mostly empty.
_MIN_MEAN_LENGTH = 128


@functools.cache
def reaches(device: torch.device) -> bool:
    built = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
    return built and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def takes_attention(q: Tensor, k: Tensor, v: Tensor, bias: Any, noise: Any, *rest: Any) -> bool:
    """Only self-attention: with unequal lengths its causal mask starts from the other corner."""
    q_offsets, k_offsets, _, _, _, dropout_p, longest = rest[:7]
    count = q_offsets.shape[0] - 1
    return (
        q.dtype in (torch.float16, torch.bfloat16)
        and bias is None
        and not dropout_p
        and longest is not None
        and q_offsets is k_offsets
        and q.shape == v.shape
        and q.shape[2] % 8 == 0
        and q.shape[2] <= 128
        and _MIN_MEAN_LENGTH * count <= q.shape[0] < 2**31
        and max(count, q.shape[1]) <= CUDA_GRID
        and reaches(q.device)
        and torch.backends.cuda.flash_sdp_enabled()
    )


def _aligned(x: Tensor) -> Tensor:
    """It reads 16 bytes at a time."""
    fits = x.stride(2) == 1 and all(n % 8 == 0 for n in (x.storage_offset(), *x.stride()[:2]))
    return x if fits and all(x.stride()) else x.clone(memory_format=torch.contiguous_format)


def attention(*args: Any) -> Any:
    if not takes_attention(*args):
        return NotImplemented
    offsets, _, _, scale, causal, _, longest, _ = args[5:]
    bounds = offsets.int()
    out, lse, *_ = _torch.cuda_flash_attention(
        *map(_aligned, args[:3]), bounds, bounds, longest, longest, 0.0, causal, False, scale=scale
    )
    return out, torch.constant_pad_nd(lse.T[..., None], (0, 1))


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Any, noise: Any, *rest: Any
) -> Any:
    if not takes_attention(q, k, v, bias, noise, *rest[2:]):
        return NotImplemented
    out, stats, offsets, _, _, scale, causal, _, longest, _, _ = rest
    bounds, lse = offsets.int(), stats.sum(2).T.contiguous()
    no_dropout = offsets.new_zeros(2, dtype=torch.uint64)
    grads = _torch.cuda_flash_attention_backward(
        *map(_aligned, (grad, q, k, v, out)),
        *(lse, bounds, bounds, longest, longest, 0.0, causal, no_dropout, no_dropout[:0]),
        scale=scale,
    )
    return *grads, q.new_empty(0, q.shape[1])
