"""Sorting and selection as one quicksort that goes only where the wanted ranks are.

An item is a 64-bit integer: a value's place in the order, then its position. So no two are equal,
and their order is the stable one. Segments where torch may choose otherwise are left to torch.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nestvmap.kernels.on_numba.simd import WINDOW, count_below
from nestvmap.kernels.on_numba.team import claim_segments, helper, kernel, launch, longest, pending
from nestvmap.kernels.on_torch import order as on_torch

__all__ = ["segment_argsort", "segment_select", "segment_topk"]

_LAST = np.iinfo(np.int64).max
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000  # as the bits of a float32
_FEW = 16  # this many leading items are found by insertion
_STABLE, _UNLESS_NAN, _UNLESS_TIED = range(3)  # when the stable order is the answer

at = np.uint64  # an index that Numba need not test for being negative


@helper
def _read(items: Any, column: Any, floating: bool, descending: bool) -> bool:
    """Make the items of a column of int32, which may be float32's bits. Returns if one is NaN."""
    flip, has_nan = -np.int64(descending), False
    for i in range(len(column)):
        key: Any = np.int64(column[i])
        if floating:
            size = key & _MAGNITUDE
            has_nan |= size > _INFINITY
            key = _MAGNITUDE if size > _INFINITY else -size if key < 0 else size
        items[i] = (key ^ flip) << 32 | i
    for i in range(WINDOW):
        items[at(len(column) + i)] = _LAST
    return has_nan


@helper
def _insert_leading(ranked: Any, items: Any, n: int, count: int) -> None:
    ranked[:count] = _LAST
    for i in range(n):
        item = items[i]
        if item < ranked[count - 1]:
            for j in range(count):
                least = min(ranked[j], item)
                item = max(ranked[j], item)
                ranked[j] = least


@helper
def _partition(items: Any, low: int, high: int) -> int:
    """Split round the median of three scattered items, with no branch to mispredict."""
    third = (high - low) // 3
    first = low + ((items[at(low)] * 0x9E3779B1 + high) >> 8 & 0xFFFF) * third // 0x10000
    a, b, c = items[at(first)], items[at(first + third)], items[at(first + 2 * third)]
    pivot, split = max(min(a, b), min(max(a, b), c)), low
    for i in range(low, high):
        item = items[at(i)]
        items[at(i)] = items[at(split)]
        items[at(split)] = item
        split += item < pivot
    return split


@helper
def _arrange(ranked: Any, items: Any, stack: Any, n: int, first: int, stop: int) -> None:
    """Put the items of ranks `first` to `stop` at those places in `ranked`."""
    if stop <= _FEW and n > 4 * WINDOW:
        _insert_leading(ranked, items, n, stop)
        return
    stack[0, 0], stack[0, 1], depth = 0, n, 1
    while depth:
        depth -= 1
        low, high = stack[depth, 0], stack[depth, 1]
        if high <= first or low >= stop:
            continue
        if high - low <= WINDOW:  # what follows these items is larger than all of them
            for i in range(low, high):
                ranked[at(low + count_below(items, low, items[at(i)]))] = items[at(i)]
            continue
        split = _partition(items, low, high)
        left = np.int64(split - low < high - split)  # the smaller part goes on top
        stack[depth + left, 0], stack[depth + left, 1] = low, split
        stack[depth + 1 - left, 0], stack[depth + 1 - left, 1] = split, high
        depth += 2


@kernel
def _rank(queue: Any, offsets: Any, arrays: Any, most: int, flags: Any, rule: int) -> None:
    out, kept, firsts, unsure, values = arrays
    items, ranked = np.empty(most + WINDOW, np.int64), np.empty(most, np.int64)
    stack, margin = np.empty((64, 2), np.int64), np.int64(rule == _UNLESS_TIED)
    while pending(queue):
        for s in claim_segments(queue, offsets)[1]:
            n, first, count = offsets[s + 1] - offsets[s], firsts[s], kept[s + 1] - kept[s]
            if not count or first < 0 or first + count > n:
                continue
            low, high = max(first - margin, 0), min(first + count + margin, n)
            for c in range(values.shape[1]):
                has_nan = _read(items, values[offsets[s] : offsets[s + 1], c], *flags)
                _arrange(ranked, items, stack, n, low, high)
                tied = has_nan and rule != _STABLE
                for i in range(low + 1, high * margin):
                    tied |= ranked[at(i)] >> 32 == ranked[at(i - 1)] >> 32
                if tied:
                    unsure[s] = True
                    break
                for i in range(count):
                    out[at(kept[s] + i), c] = ranked[at(first + i)] & 0xFFFFFFFF


def _as_int32(values: Tensor) -> Tensor | None:
    """Integers, or the bits of floats, if 32 of them hold every value."""
    if values.is_floating_point():
        return None if values.dtype == torch.float64 else values.float().view(torch.int32)
    if values.dtype == torch.int64:
        low, high = values.aminmax()
        return values.int() if int(low) >= -(2**31) and int(high) < 2**31 else None
    return values.int() if values.dtype.itemsize < 4 or values.dtype == torch.int32 else None


def _ranked(
    dense: on_torch.Dense,
    values: Tensor,
    offsets: Tensor,
    kept: Tensor,
    firsts: Tensor | None = None,
    *,
    rule: int,
    descending: bool = False,
    k: Tensor | None = None,
) -> Any:
    """The positions of each segment's ranks from `firsts` on, as many as `kept` has room for."""
    if not values.is_cpu or values.shape[0] >= 2**31 or (keys := _as_int32(values)) is None:
        return NotImplemented
    count, keys = offsets.shape[0] - 1, keys.reshape(values.shape[0], -1).contiguous()
    make = offsets.new_empty if kept is offsets else offsets.new_zeros
    out, unsure = make(int(kept[-1]), *values.shape[1:]), np.zeros(count, np.bool_)
    starts = np.zeros(count, np.int64) if firsts is None else firsts.numpy()
    arrays = out.view(-1, keys.shape[1]).numpy(), kept.numpy(), starts, unsure, keys.numpy()
    launch(_rank, offsets, arrays, longest(offsets), (values.is_floating_point(), descending), rule)
    if unsure.any():
        on_torch.by_length(
            dense, out, kept, values, offsets, k, torch.from_numpy(unsure.nonzero()[0])
        )
    return out


def segment_argsort(values: Tensor, offsets: Tensor, descending: bool, stable: bool) -> Any:
    dense, rule = on_torch.sorter(descending, stable), _STABLE if stable else _UNLESS_TIED
    return _ranked(dense, values, offsets, offsets, rule=rule, descending=descending)


def segment_topk(
    values: Tensor, offsets: Tensor, kept: Tensor, total: int, largest: bool, in_order: bool
) -> Any:
    if not in_order:  # then only torch knows the order that it gives
        return NotImplemented
    dense = on_torch.leader(largest, True)
    return _ranked(
        dense, values, offsets, kept, rule=_UNLESS_TIED, descending=largest, k=kept.diff()
    )


def segment_select(values: Tensor, offsets: Tensor, op: str, k: Tensor | None) -> Any:
    if op == "mode":
        return NotImplemented
    firsts, rule = ((offsets.diff() - 1) >> 1, _UNLESS_NAN) if k is None else (k - 1, _UNLESS_TIED)
    kept = torch.arange(offsets.shape[0], device=offsets.device)
    return _ranked(on_torch.selector(op), values, offsets, kept, firsts, rule=rule, k=k)
