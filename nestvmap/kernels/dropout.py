"""Which attention weights dropout keeps, worked out wherever it is needed and never stored.

Each query draws one 32-bit number for each head, its noise. Hashing that with a key's position
gives the pair's own number. Every back end repeats this arithmetic, in int32 with signed shifts, so
any backward pass can follow any forward pass.
"""

from __future__ import annotations

import torch
from torch import Tensor

STRIDE = -0x61C88647  # 2^32 over the golden ratio, which spreads the positions over all the bits
ROUNDS = ((16, 0x7FEB352D), (15, -0x7B935975))  # a shift and a factor: Wellons's lowbias32


def draw(q: Tensor) -> Tensor:
    """(Tq, H): the noise of these queries, from torch's generator."""
    return torch.randint(-(2**31), 2**31 - 1, q.shape[:2], dtype=torch.int32, device=q.device)


def terms(p: float) -> tuple[int, float]:
    """The least number whose weight is kept, and the factor on a weight that is."""
    return min(int(p * 2**32), 2**32 - 1) - 2**31, 1 / (1 - p) if p < 1 else 0.0


def factors(noise: Tensor, positions: Tensor, p: float, dtype: torch.dtype) -> Tensor:
    """What each weight is multiplied by. The queries' noise and the keys' positions broadcast."""
    numbers, (least, gain) = noise + positions.int() * STRIDE, terms(p)
    for shift, factor in ROUNDS:
        numbers = numbers.bitwise_xor_(numbers >> shift).mul_(factor)
    return (numbers >= least).to(dtype).mul_(gain)
