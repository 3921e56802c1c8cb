"""Hypothesis strategies for ragged batches. They shrink towards few, short, simple examples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

try:
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError(
        "nestvmap.testing.strategies needs Hypothesis: pip install hypothesis"
    ) from error

__all__ = ["batches", "lengths", "tensors"]


@st.composite
def lengths(
    draw: Any, count: int | None = None, *, min_length: int = 0, max_length: int = 8
) -> list[int]:
    """One length for each of `count` examples (default: 1 to 6).

    Besides arbitrary ones, they are often all equal, or short with one of `max_length`.
    """
    if not 0 <= min_length <= max_length:
        raise ValueError(f"lengths from {min_length} to {max_length} do not exist")
    usual = st.integers(min_length, min(max_length, min_length + 8))
    fewest, most = (1, 6) if count is None else (count, count)
    drawn = draw(st.lists(usual, min_size=fewest, max_size=most))
    kind = draw(st.sampled_from(["arbitrary", "equal", "outlier"]))
    if kind == "equal":
        return drawn[:1] * len(drawn)
    if kind == "outlier" and drawn:
        drawn[draw(st.integers(0, len(drawn) - 1))] = draw(st.integers(min_length, max_length))
    return drawn


@st.composite
def tensors(draw: Any, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor of this shape: random values that shrink to a count from 1."""
    seed = draw(st.integers(0, 2**16))
    if seed == 0:
        counted = torch.arange(1, math.prod(shape) + 1).view(tuple(shape))
        return counted % 2 == 1 if dtype == torch.bool else counted.to(dtype)
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(tuple(shape), dtype=dtype, generator=generator)
    low, high = (0, 2) if dtype == torch.bool else (-4 * dtype.is_signed, 5)
    return torch.randint(low, high, tuple(shape), dtype=dtype, generator=generator)


@st.composite
def batches(
    draw: Any,
    shape: Sequence[int | Sequence[int] | None] = (None,),
    dtype: torch.dtype = torch.float32,
    *,
    count: int | None = None,
    min_length: int = 0,
    max_length: int = 8,
) -> list[Tensor]:
    """A list of examples of this shape.

    A dim is an int, None for a ragged one, or a list with its size in each example. Draw such a
    list from `lengths` to give several batches the same lengths.
    """
    listed = [d for d in shape if isinstance(d, Sequence)]
    count = len(listed[0]) if listed and count is None else count
    if any(len(d) != count for d in listed):
        raise ValueError(f"each list in {shape} needs one size for each of {count} examples")
    if not all(d is None or d in listed or (isinstance(d, int) and d >= 0) for d in shape):
        raise ValueError(f"each dim of {shape} must be a size, None or a list of sizes")
    dims: list[Any] = []
    for d in shape:
        if d is None:
            d = draw(lengths(count, min_length=min_length, max_length=max_length))
            count = len(d)
        dims.append(d)
    count = draw(st.integers(1, 6)) if count is None else count
    return [
        draw(tensors([d if isinstance(d, int) else d[i] for d in dims], dtype))
        for i in range(count)
    ]
