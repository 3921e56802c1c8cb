"""Kinds of dtype, and the precision that rules compute in."""

from __future__ import annotations

import torch

from nestvmap.batching.tensor import BatchedNested

HALF = (torch.float16, torch.bfloat16)


def is_inexact(dtype: torch.dtype) -> bool:
    """Whether this is a floating-point or a complex dtype."""
    return dtype.is_floating_point or dtype.is_complex


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a result of `dtype` is accumulated."""
    return torch.float32 if dtype in HALF else dtype


def cast(x: BatchedNested, dtype: torch.dtype | None) -> BatchedNested:
    return x if dtype is None or dtype == x.dtype else x.like(x.packed.to(dtype))


MASKS = (torch.bool, torch.uint8)
