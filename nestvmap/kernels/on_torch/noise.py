"""Noise in blocks of rows that stay in the cache."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from nestvmap.kernels import reference

__all__ = ["noise"]

_BLOCK = 1 << 16  # elements


def noise(out: Tensor, starts: Tensor, steps: Tensor, seed: int) -> Any:
    if not out.is_cpu or out.numel() <= _BLOCK:
        return NotImplemented
    rows = max(_BLOCK // out.shape[1], 1)
    for block, firsts in zip(out.split(rows), starts.split(rows)):
        reference.noise(block, firsts, steps, seed)
    return out
