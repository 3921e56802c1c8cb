"""Fewer page faults on the CPU, where touching fresh memory costs several times a copy into it."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch

ALWAYS_FRESH = 32 << 20  # glibc takes a block of this many bytes straight from the system
MOST_HOLES = 64 << 20  # bytes


@functools.cache
def keep_freed_memory() -> None:
    """Let the buffers of one op or pass be used again by the next, without new page faults.

    glibc keeps free memory up to twice the largest block that the process has freed so far, and
    returns the rest to the system. So free one large block, whose pages are never touched.
    """
    bytes(ALWAYS_FRESH - (1 << 20))


class _Usage(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("_", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("top", ctypes.c_size_t))


@functools.cache
def _glibc() -> Any:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    if library is None or not hasattr(library, "mallinfo2"):
        return None
    library.mallinfo2.restype = _Usage
    return library


class Holes:
    """Keeps the free memory between the results of many passes from adding up.

    glibc cannot put an aligned buffer into the hole that an equal one left, and a small result
    beside the hole keeps it from growing. So each pass may take fresh memory.
    """

    _accepted: int | None = None

    def release(self) -> None:
        """Call between passes. Gives the free pages back once there are many more than before."""
        if (library := _glibc()) is not None:
            usage = library.mallinfo2()
            free = usage.free - usage.top
            if self._accepted is None:
                self._accepted = free
            elif free > self._accepted + MOST_HOLES:
                library.malloc_trim(0)
                self._accepted = free


def cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat` of tensors of one rank and dtype. A very large result asks for huge pages."""
    first = parts[0]
    if torch.compiler.is_compiling() or not _is_worth_advice(parts):
        return torch.cat(list(parts), dim)
    shape = [*first.shape[:dim], sum(x.shape[dim] for x in parts), *first.shape[dim + 1 :]]
    out = first.new_empty(shape)
    skipped = -out.data_ptr() % mmap.PAGESIZE
    start, length = ctypes.c_void_p(out.data_ptr() + skipped), max(out.nbytes - skipped, 0)
    ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return torch.cat(list(parts), dim, out=out)


def _is_worth_advice(parts: Sequence[Tensor]) -> bool:
    """The first part stands for all in a first, cheap estimate. `out=` rules out derivatives."""
    first = parts[0]
    return (
        type(first) is Tensor
        and first.is_cpu
        and first.layout == torch.strided
        and first.numel() * len(parts) * 64 > ALWAYS_FRESH
        and hasattr(mmap, "MADV_HUGEPAGE")
        and sum(map(Tensor.numel, parts)) * first.itemsize >= ALWAYS_FRESH
        and not (_torch.functorch_active() or _torch.forward_mode_active() or first.is_quantized)
        and all(type(x) is Tensor and x.ndim == first.ndim and not x.requires_grad for x in parts)
    )
