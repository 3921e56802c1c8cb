"""Fewer page faults on the CPU, where touching fresh memory costs several times a copy into it."""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from nestvmap._compat import _torch

ALWAYS_FRESH = 32 << 20  # glibc takes a block of this many bytes straight from the system


@functools.cache
def keep_freed_memory() -> None:
    """Let the buffers of one op or pass be used again by the next, without new page faults.

    glibc keeps free memory up to twice the largest block that the process has freed so far, and
    returns the rest to the system. So free one large block, whose pages are never touched.
    """
    bytes(ALWAYS_FRESH - (1 << 20))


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
