"""Random numbers that are a function of a position, so that any part of them can be made alone.

The number at row `r` and column `c` is SplitMix64's hash of `seed + starts[r] + steps[c]`. Every
back end repeats this arithmetic, in int64 with signed shifts.
"""

from __future__ import annotations

import torch
from torch import Tensor

from nestvmap.kernels import backend
from nestvmap.kernels.reference import ROUNDS


def scramble(x: int) -> int:
    """The same hash of one number."""
    x = _signed(x - 0x61C8864680B583EB)  # or 0 would stay 0
    for shift, factor in ROUNDS:
        x = _signed((x ^ x >> shift) * factor)
    return x


def _signed(x: int) -> int:
    return (x + 2**63) % 2**64 - 2**63


def noise(starts: Tensor, steps: Tensor, seed: int, dtype: torch.dtype) -> Tensor:
    """(T,) and (W,) -> (T, W): float32 or float64 in [0, 1), or int64 in [0, 2^63)."""
    out = starts.new_empty(starts.shape[0], steps.shape[0], dtype=dtype)
    return backend.run("noise", (out, starts, steps, seed), out.numel())
