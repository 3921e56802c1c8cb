"""Noise in one sweep."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nestvmap.kernels.on_numba.team import claim_rows, kernel, launch, pending
from nestvmap.kernels.reference import ROUNDS

__all__ = ["noise"]

(_FIRST_SHIFT, _FIRST), (_SECOND_SHIFT, _SECOND) = ROUNDS


@kernel
def _noise(queue: Any, offsets: Any, out: Any, starts: Any, steps: Any, seed: int) -> None:
    while pending(queue):
        _, _, low, high = claim_rows(queue, offsets)
        for r in range(low, min(high, len(starts))):
            start, row = starts[r] + seed, out[r]
            for c in range(len(steps)):
                x = start + steps[c]
                x = (x ^ x >> _FIRST_SHIFT) * _FIRST
                x = (x ^ x >> _SECOND_SHIFT) * _SECOND
                row[c] = np.float32(np.int32((x >> 40) + 2**23)) * np.float32(2.0**-24)


def noise(out: Tensor, starts: Tensor, steps: Tensor, seed: int) -> Any:
    if not out.is_cpu or out.dtype != torch.float32:
        return NotImplemented
    offsets = torch.tensor([0, len(starts)], device="cpu")
    launch(_noise, offsets, out.numpy(), starts.numpy(), steps.numpy(), seed)
    return out
