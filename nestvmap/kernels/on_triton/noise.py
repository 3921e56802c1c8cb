"""Noise in one launch."""

# mypy: allow-untyped-defs
from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nestvmap.kernels.on_triton import grid
from nestvmap.kernels.on_triton.segment import flat_tile, launch_flat
from nestvmap.kernels.reference import ROUNDS

__all__ = ["noise"]

_FIRST_SHIFT, _FIRST, _SECOND_SHIFT, _SECOND = map(tl.constexpr, (*ROUNDS[0], *ROUNDS[1]))


@triton.jit(do_not_specialize=["total", "seed"])
def _noise(
    out, total, width, starts, steps, seed: tl.int64, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows, columns, mask = flat_tile(total, width, ROWS, COLUMNS)
    x = tl.load(starts + rows, rows < total)[:, None] + tl.load(steps + columns, columns < width)
    x += seed
    x = (x ^ x >> _FIRST_SHIFT) * _FIRST
    x = (x ^ x >> _SECOND_SHIFT) * _SECOND
    values = ((x >> 40) + 2**23).to(tl.int32).to(tl.float32) * 2.0**-24
    tl.store(out + rows[:, None] * width + columns, values, mask)


def noise(out: Tensor, starts: Tensor, steps: Tensor, seed: int) -> Any:
    if out.dtype != torch.float32 or not grid.reaches(out.device):
        return NotImplemented
    return launch_flat(_noise, out, out.shape[0], starts, steps, seed)
