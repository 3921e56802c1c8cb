"""Launching, and how a program finds its work from the offsets alone.

Grids have one dim and a size that follows from tensor shapes. A kernel that works on blocks of one
segment's rows numbers them by slot: segment s owns the slots from `offsets[s] // BLOCK + s` up to
the next segment's. That is enough for its blocks, wastes at most one, and needs no table.

Device functions annotate only constants, because Triton acts on annotations.
"""

# mypy: allow-untyped-defs
from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Kernel arguments that change with the lengths.
_VARYING = ("count", "total", "length", "first_pass")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_INTERPRETED = triton.knobs.runtime.interpret


def kernel(function: Callable[..., None]) -> Any:
    varying = [name for name in inspect.signature(function).parameters if name in _VARYING]
    return triton.jit(function, do_not_specialize=varying)


def launch(compiled: Any, programs: int, out: Tensor, *args: Any, **options: Any) -> None:
    with torch.cuda.device(out.device) if out.is_cuda else contextlib.nullcontext():
        compiled[(programs,)](out, *args, **options)


@functools.cache
def reaches(device: torch.device) -> bool:
    """Whether these kernels can run on a device."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0) and not torch.version.hip
    return _INTERPRETED and device.type == "cpu"


def takes(*tensors: Tensor | None) -> bool:
    return all(x is None or (x.dtype in _FLOATS and reaches(x.device)) for x in tensors)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def tile(size: int, most: int, least: int = 1) -> int:
    """The power of two that covers `size`, within limits."""
    return max(min(1 << (size - 1).bit_length(), most), least)


def slots(offsets: Tensor, total: int, block: int) -> int:
    return total // block + offsets.shape[0] - 1


def strided(x: Tensor) -> tuple[Any, ...]:
    """(T, H, K) as a kernel sees it: the tensor with adjacent columns, and two strides."""
    x = x if x.stride(2) == 1 or x.shape[2] == 1 else x.contiguous()
    return x, x.stride(0), x.stride(1)


def precision() -> str:
    """How `tl.dot` treats float32: as torch's own matmul does."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


@triton.jit
def split(number, parts):
    return number // parts, number % parts


@triton.jit
def program(parts):
    """This program's number as a 64-bit (item, part)."""
    return split(tl.program_id(0).to(tl.int64), parts)


@triton.jit
def _search(offsets, low, span, rows):
    while span > 1:
        half = span // 2
        low = tl.where(tl.load(offsets + low + half) <= rows, low + half, low)
        span -= half
    return low


@triton.jit
def owners(offsets, count, rows):
    """The segment of each of some nearby rows. Rows past the end get the last segment."""
    ends = tl.where(tl.arange(0, 2) == 0, tl.min(rows, 0), tl.max(rows, 0))
    ends = _search(offsets, tl.zeros_like(ends), count, ends)
    low = tl.min(ends, 0)
    return _search(offsets, tl.zeros_like(rows) + low, tl.max(ends, 0) - low + 1, rows)


@triton.jit
def extent(offsets, segment):
    """A segment's first row and its length."""
    start = tl.load(offsets + segment)
    return start, tl.load(offsets + segment + 1) - start


@triton.jit
def block_at(offsets, count, slot, BLOCK: tl.constexpr):
    """The segment that owns a slot, and the position in it of the block's first row."""
    segment = slot * 0
    while count > 1:
        middle = segment + count // 2
        segment = tl.where(tl.load(offsets + middle) // BLOCK + middle <= slot, middle, segment)
        count -= count // 2
    return segment, (slot - segment - tl.load(offsets + segment) // BLOCK) * BLOCK


@triton.jit
def load_rows(x, start, head, rows, length, columns, width):
    """`x[start + rows, head, columns]` of a `strided` tensor, with zeros outside the segment."""
    at = x[0] + (start + rows[:, None]) * x[1] + head * x[2] + columns[None, :]
    return tl.load(at, (rows[:, None] < length) & (columns[None, :] < width), 0.0)


@triton.jit
def store_rows(out, values, start, head, heads, rows, length, columns, width):
    """The same place in a contiguous (T, heads, width)."""
    at = out + ((start + rows[:, None]) * heads + head) * width + columns[None, :]
    tl.store(at, values, (rows[:, None] < length) & (columns[None, :] < width))
