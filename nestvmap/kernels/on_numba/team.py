"""Running a compiled kernel on torch's own threads.

Numba's thread pools are each unsafe either after a fork or with concurrent callers, and any second
pool would compete with torch's threads, which spin for a while after every op. So the kernel runs
on torch's OpenMP team, each thread claiming a share of the rows until none is left.
"""

from __future__ import annotations

import ctypes
import itertools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.kernels import backend
from nestvmap.kernels.on_numba.simd import LANES, fetch_add

if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
    raise RuntimeError("NUMBA_DISABLE_JIT is set")

_Task = ctypes.CFUNCTYPE(None)
_parallel = getattr(ctypes.CDLL(_torch.extension_path), "GOMP_parallel", None)
if _parallel is not None:
    _parallel.argtypes = (_Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    _parallel.restype = None

_NEXT, _SHARES, _HEADS, _SCRATCH, _SCRATCH_SIZE = range(5)  # the fields of a queue
_SHARES_PER_THREAD = 16
_MIN_SHARE = 64  # rows


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def kernel(function: Callable[..., None]) -> Any:
    """Compile a function of `(queue, offsets, ...)` for `launch`."""
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # no folder for the cache is writable
        return numba.njit(function, **options)


def takes(*tensors: Tensor | None) -> bool:
    return all(
        x is None or (x.dtype == torch.float32 and x.is_cpu and x.data_ptr() % 4 == 0)
        for x in tensors
    )


def unit_stride(x: Tensor) -> Tensor:
    """`x`, with the elements of its last dim adjacent."""
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()


def strided(x: Tensor) -> tuple[int, ...]:
    """A tensor as a kernel sees it: (address, *strides). The caller keeps it alive."""
    return (x.data_ptr() // 4, *x.stride())


def longest(offsets: Tensor) -> int:
    return int(np.diff(offsets.numpy()).max())


def launch(compiled: Any, offsets: Tensor, *args: Any, heads: int = 1, scratch: int = 0) -> None:
    """Run over the rows of `offsets`, once per head, with `scratch` floats for each thread."""
    bounds = offsets.numpy()
    threads = 1 if backend.forked or _parallel is None else torch.get_num_threads()
    shares = min(max(int(bounds[-1]) // _MIN_SHARE, 1), threads * _SHARES_PER_THREAD)
    threads, scratch = min(threads, shares * heads), -(-scratch // LANES) * LANES
    memory = torch.empty(threads * scratch, dtype=torch.float32, device="cpu")
    fields = [0, shares, heads, memory.data_ptr() // 4, scratch]
    if threads == 1 or not _on_team(threads, compiled, np.array(fields, np.int64), bounds, *args):
        compiled(np.array(fields, np.int64), bounds, *args)  # a thread's error is raised here


def _on_team(threads: int, compiled: Any, queue: Any, *args: Any) -> bool:
    """Run a kernel on several threads, and say whether all of them finished.

    ctypes swallows a callback's exceptions. So an empty queue does the compiling here, and the
    callback runs no Python bytecode, in which Ctrl-C could be raised.
    """
    assert _parallel is not None
    compiled(np.zeros_like(queue), *args)
    waiting, finished = iter([(queue, *args)] * threads), list[None]()
    turns = map(finished.append, itertools.starmap(compiled, waiting))
    _parallel(_Task(partial(next, turns)), None, threads, 0)
    return len(finished) + operator.length_hint(waiting) == threads


@helper
def claim_scratch(queue: Any) -> int:
    """The address of this thread's scratch. Call it once."""
    return fetch_add(queue, _SCRATCH, queue[_SCRATCH_SIZE])


@helper
def pending(queue: Any) -> bool:
    return queue[_NEXT] < queue[_SHARES] * queue[_HEADS]


@helper
def _segments_before(offsets: Any, row: int) -> int:
    """How many segments start before `row`."""
    low, high = 0, len(offsets) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if offsets[middle] < row else (low, middle)
    return low


@helper
def _claim(queue: Any, offsets: Any) -> tuple[int, int, int]:
    share, head = divmod(fetch_add(queue, _NEXT, 1), queue[_HEADS])
    rows = offsets[-1] + 1  # empty segments may start at the very end
    return head, share * rows // queue[_SHARES], (share + 1) * rows // queue[_SHARES]


@helper
def claim_segments(queue: Any, offsets: Any) -> tuple[int, range]:
    """A head and some whole segments; none when another thread was first."""
    head, low, high = _claim(queue, offsets)
    return head, range(_segments_before(offsets, low), _segments_before(offsets, high))


@helper
def claim_rows(queue: Any, offsets: Any) -> tuple[int, range, int, int]:
    """A head, a range of rows and the segments that it touches, so a long one is shared out."""
    head, low, high = _claim(queue, offsets)
    first = _segments_before(offsets, low + 1) - 1
    return head, range(first, _segments_before(offsets, high)), low, high
