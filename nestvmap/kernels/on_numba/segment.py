"""Segment ops in one or two passes over each segment, while it is in cache.

A strip is what one vector walks along: LANES columns row by row, or, when there is only one
column, LANES rows at a time. It is (start, stop, step, lanes) in elements.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nestvmap.kernels.on_numba import simd
from nestvmap.kernels.on_numba.simd import LANES, double, get, load, put, single, splat, store
from nestvmap.kernels.on_numba.team import (
    claim_scratch,
    claim_segments,
    helper,
    kernel,
    launch,
    pending,
    takes,
)

__all__ = [
    "copy_runs",
    "segment_arg_extreme",
    "segment_arg_scan",
    "segment_broadcast",
    "segment_cumsum",
    "segment_extreme",
    "segment_flip",
    "segment_logsumexp",
    "segment_scan",
    "segment_softmax",
    "segment_sum",
    "segment_variance",
]

# Segments larger than this on average leave the cache, and torch divides each among its threads.
_MAX_MEAN_ELEMENTS = 1 << 16

_SUM, _MEAN, _MAX, _MIN, _LOGSUMEXP, _SOFTMAX, _LOG_SOFTMAX = range(7)


@helper
def _strip(offsets: Any, s: int, column: int, width: int) -> tuple[int, int, int, int]:
    if width == 1:
        return offsets[s], offsets[s + 1], LANES, LANES
    return offsets[s] * width + column, offsets[s + 1] * width, width, width - column


@helper
def _total(values: int, strip: Any) -> Any:
    start, stop, step, lanes = strip
    total = double(splat(0))
    for i in range(start, stop, step):
        total = total + double(load(values + i, min(lanes, stop - i), splat(0)))
    return total


@helper
def _largest(values: int, strip: Any, sign: Any, width: int) -> Any:
    """The maximum of `sign * values`."""
    start, stop, step, lanes = strip
    top = splat(-math.inf)
    rest = top * sign
    for i in range(start, stop, step):
        top = simd.maximum(top, load(values + i, min(lanes, stop - i), rest) * sign)
    return simd.max_across(top) if width == 1 else top


@helper
def _mass(values: int, strip: Any, top: Any, width: int, weights: int) -> Any:
    """The sum of `exp(values - top)`. The terms are written to `weights` unless that is 0."""
    start, stop, step, lanes = strip
    total = double(splat(0))
    for i in range(start, stop, step):
        weight = simd.exp(load(values + i, min(lanes, stop - i), splat(-math.inf)) - top)
        total = total + double(weight)
        if weights:
            store(weights + i, min(lanes, stop - i), weight)
    return single(simd.sum_across(total) if width == 1 else total)


@helper
def _log(vector: Any, width: int) -> Any:
    return splat(math.log(simd.first_lane(vector))) if width == 1 else simd.log(vector)


@kernel
def _reduce(queue: Any, offsets: Any, out: int, values: int, width: int, op: int) -> None:
    while pending(queue):
        for s in claim_segments(queue, offsets)[1]:
            for column in range(0, width, LANES):
                strip = _strip(offsets, s, column, width)
                if op <= _MEAN:
                    total = _total(values, strip)
                    result = single(simd.sum_across(total) if width == 1 else total)
                    if op == _MEAN:
                        result = result / splat(offsets[s + 1] - offsets[s])
                else:
                    sign = splat(-1 if op == _MIN else 1)
                    result = _largest(values, strip, sign, width) * sign
                if op == _LOGSUMEXP:  # an infinite or NaN maximum is the result already
                    mass = _mass(values, strip, result, width, 0)
                    result = result + simd.finite_or_zero(_log(mass, width))
                if width == 1:  # the lines are often short, and a masked store is slow
                    put(out + s, simd.first_lane(result))
                else:
                    store(out + s * width + column, width - column, result)


@kernel
def _variance(queue: Any, offsets: Any, outs: Any, values: int, width: int, options: Any) -> None:
    correction, root = options
    while pending(queue):
        for s in claim_segments(queue, offsets)[1]:
            n = offsets[s + 1] - offsets[s]
            count, freedom = simd.splat_double(n), max(n - correction, 0) if n else 0
            for column in range(0, width, LANES):
                start, stop, step, lanes = strip = _strip(offsets, s, column, width)
                total = _total(values, strip)
                mean = (simd.sum_across(total) if width == 1 else total) / count
                centre, squares = single(mean), double(splat(0))
                for i in range(start, stop, step):
                    gap = double(load(values + i, min(lanes, stop - i), centre)) - double(centre)
                    squares = simd.fma(gap, gap, squares)
                error = mean - double(centre)
                squares = simd.sum_across(squares) if width == 1 else squares
                out = (squares - count * error * error) / simd.splat_double(freedom)
                out = simd.sqrt(out) if root else out
                store(outs[0] + s * width + column, width - column, single(out))
                store(outs[1] + s * width + column, width - column, centre)


@kernel
def _softmax(queue: Any, offsets: Any, out: int, values: int, width: int, op: int) -> None:
    while pending(queue):
        for s in claim_segments(queue, offsets)[1]:
            for column in range(0, width, LANES):
                start, stop, step, lanes = strip = _strip(offsets, s, column, width)
                top = _largest(values, strip, splat(1), width)
                mass = _mass(values, strip, top, width, out if op == _SOFTMAX else 0)
                last = splat(1) / mass if op == _SOFTMAX else _log(mass, width)
                for i in range(start, stop, step):
                    count = min(lanes, stop - i)
                    if op == _SOFTMAX:
                        store(out + i, count, load(out + i, count, top) * last)
                    else:
                        store(out + i, count, load(values + i, count, top) - top - last)


@kernel
def _cumsum(queue: Any, offsets: Any, out: int, values: int, width: int, back: bool) -> None:
    while pending(queue):
        for s in claim_segments(queue, offsets)[1]:
            rows = range(offsets[s], offsets[s + 1], 1)
            if back:
                rows = range(offsets[s + 1] - 1, offsets[s] - 1, -1)
            if width == 1:
                running = 0.0
                for row in rows:
                    running += get(values + row)
                    put(out + row, running)
                continue
            for column in range(0, width, LANES):
                total, count = double(splat(0)), width - column
                for row in rows:
                    total = total + double(load(values + row * width + column, count, splat(0)))
                    store(out + row * width + column, count, single(total))


@kernel
def _cumprod(queue: Any, offsets: Any, out: int, values: int, width: int, _: int) -> None:
    while pending(queue):
        for s in claim_segments(queue, offsets)[1]:
            if width == 1:
                running = 1.0
                for row in range(offsets[s], offsets[s + 1]):
                    running *= get(values + row)
                    put(out + row, running)
                continue
            for column in range(0, width, LANES):
                total, count = double(splat(1)), width - column
                for row in range(offsets[s], offsets[s + 1]):
                    total = total * double(load(values + row * width + column, count, splat(1)))
                    store(out + row * width + column, count, single(total))


@kernel
def _logcumsumexp(queue: Any, offsets: Any, out: int, values: int, width: int, _: int) -> None:
    """Keeps the largest value so far, and the sum of `exp(value - that)`."""
    while pending(queue):
        for s in claim_segments(queue, offsets)[1]:
            for column in range(width):
                top, mass = -math.inf, 0.0
                for row in range(offsets[s], offsets[s + 1]):
                    value = float(get(values + row * width + column))
                    if value > top:
                        top, mass = value, mass * math.exp(top - value) + 1
                    else:
                        mass += 1 if value == top else math.exp(value - top)
                    put(out + row * width + column, top + math.log(mass))


@kernel
def _arg_scan(queue: Any, offsets: Any, arrays: Any, width: int, sign: Any) -> None:
    """The last row so far that holds the extreme, or the last NaN. The arrays are flat."""
    out, index, values = arrays
    while pending(queue):
        for s in claim_segments(queue, offsets)[1]:
            start = offsets[s] * width
            for position in range(offsets[s + 1] - offsets[s]):
                back = np.uint64(width if position else 0)
                for i in range(np.uint64(start), np.uint64(start + width)):
                    value, best, where = values[i], out[i - back], index[i - back]
                    wins = (value * sign >= best * sign) | (value != value) | (position == 0)
                    out[i], index[i] = value if wins else best, position if wins else where
                start += width


@kernel
def _locate(queue: Any, offsets: Any, index: Any, best: int, values: int, width: int) -> None:
    """The first row that holds `best`, which is NaN if any row does."""
    while pending(queue):
        for s in claim_segments(queue, offsets)[1]:
            for column in range(width):
                wanted = get(best + s * width + column)
                for row in range(offsets[s], offsets[s + 1]):
                    value = get(values + row * width + column)
                    if value == wanted or value != value:
                        index[s * width + column] = row - offsets[s]
                        put(best + s * width + column, value)  # 0.0 equals -0.0
                        break


@kernel
def _broadcast(queue: Any, offsets: Any, out: int, values: int, width: int) -> None:
    """For rows that fit in a vector, which holds as many copies of one as it can."""
    scratch, step = claim_scratch(queue), LANES // width * width
    while pending(queue):
        for s in claim_segments(queue, offsets)[1]:
            copies, stop = splat(get(values + s * width)), offsets[s + 1] * width
            if width > 1:
                for i in range(0, step, width):
                    store(scratch + i, LANES, load(values + s * width, width, copies))
                copies = load(scratch, LANES, copies)
            for i in range(offsets[s] * width, stop, step):
                store(out + i, stop - i, copies)


@kernel
def _copy_runs(queue: Any, offsets: Any, starts: Any, out: int, values: int, width: int) -> None:
    while pending(queue):
        for s in claim_segments(queue, offsets)[1]:
            target, source = out + offsets[s] * width, values + starts[s] * width
            count = (offsets[s + 1] - offsets[s]) * width
            for i in range(0, count, LANES):
                store(target + i, count - i, load(source + i, count - i, splat(0)))


@kernel
def _flip(queue: Any, offsets: Any, out: int, values: int, width: int) -> None:
    while pending(queue):
        for s in claim_segments(queue, offsets)[1]:
            first, last = offsets[s], offsets[s + 1] - 1
            if width == 1:
                for row in range(last - first + 1):
                    put(out + first + row, get(values + last - row))
                continue
            for row in range(last - first + 1):
                target, source = out + (first + row) * width, values + (last - row) * width
                for i in range(0, width, LANES):
                    store(target + i, width - i, load(source + i, width - i, splat(0)))


def _run(compiled: Any, values: Tensor, offsets: Tensor, rows: int, option: int) -> Any:
    if not takes(values) or values.numel() > _MAX_MEAN_ELEMENTS * (offsets.shape[0] - 1):
        return NotImplemented
    values, out = values.contiguous(), values.new_empty(rows, *values.shape[1:])
    width = values.numel() // values.shape[0]
    launch(compiled, offsets, out.data_ptr() // 4, values.data_ptr() // 4, width, option)
    return out


def segment_sum(values: Tensor, offsets: Tensor, mean: bool) -> Any:
    if values.numel() > values.shape[0]:  # embedding_bag reads wider rows as fast as memory allows
        return NotImplemented
    return _run(_reduce, values, offsets, offsets.shape[0] - 1, _MEAN if mean else _SUM)


def segment_variance(values: Tensor, offsets: Tensor, correction: float, root: bool) -> Any:
    if not takes(values):
        return NotImplemented
    values, shape = values.contiguous(), (offsets.shape[0] - 1, *values.shape[1:])
    out, mean = values.new_empty(shape), values.new_empty(shape)
    addresses = (out.data_ptr() // 4, mean.data_ptr() // 4), values.data_ptr() // 4
    launch(_variance, offsets, *addresses, values.numel() // values.shape[0], (correction, root))
    return out, mean


def segment_logsumexp(values: Tensor, offsets: Tensor) -> Any:
    return _run(_reduce, values, offsets, offsets.shape[0] - 1, _LOGSUMEXP)


def segment_extreme(values: Tensor, offsets: Tensor, largest: bool) -> Any:
    return _run(_reduce, values, offsets, offsets.shape[0] - 1, _MAX if largest else _MIN)


def segment_arg_extreme(values: Tensor, offsets: Tensor, largest: bool) -> Any:
    values = values.contiguous()
    if (best := segment_extreme(values, offsets, largest)) is NotImplemented:
        return NotImplemented
    index = torch.zeros_like(best, dtype=torch.int64)
    addresses = best.data_ptr() // 4, values.data_ptr() // 4
    launch(_locate, offsets, index.view(-1).numpy(), *addresses, best.numel() // best.shape[0])
    return best, index


def segment_softmax(values: Tensor, offsets: Tensor, log: bool) -> Any:
    return _run(_softmax, values, offsets, values.shape[0], _LOG_SOFTMAX if log else _SOFTMAX)


def segment_cumsum(values: Tensor, offsets: Tensor, reverse: bool) -> Any:
    return _run(_cumsum, values, offsets, values.shape[0], reverse)


def segment_scan(values: Tensor, offsets: Tensor, op: str) -> Any:
    return _run(_cumprod if op == "cumprod" else _logcumsumexp, values, offsets, values.shape[0], 0)


def segment_arg_scan(values: Tensor, offsets: Tensor, largest: bool) -> Any:
    if not takes(values):
        return NotImplemented
    out, index = values.new_empty(values.shape), offsets.new_empty(values.shape)
    arrays = tuple(x.detach().contiguous().view(-1).numpy() for x in (out, index, values))
    sign = np.float32(1 if largest else -1)
    launch(_arg_scan, offsets, arrays, values.numel() // values.shape[0], sign)
    return out, index


def segment_broadcast(values: Tensor, offsets: Tensor, total: int) -> Any:
    width = values.numel() // values.shape[0]
    if not takes(values) or width > LANES:  # index_select copies wider rows well
        return NotImplemented
    values, out = values.contiguous(), values.new_empty(total, *values.shape[1:])
    addresses = out.data_ptr() // 4, values.data_ptr() // 4
    launch(_broadcast, offsets, *addresses, width, scratch=2 * LANES)
    return out


def segment_flip(values: Tensor, offsets: Tensor) -> Any:
    if not takes(values):
        return NotImplemented
    values, out = values.contiguous(), values.new_empty(values.shape)
    width = values.numel() // values.shape[0]
    launch(_flip, offsets, out.data_ptr() // 4, values.data_ptr() // 4, width)
    return out


def copy_runs(values: Tensor, starts: Tensor, offsets: Tensor, total: int) -> Any:
    if not takes(values):
        return NotImplemented
    values, out = values.contiguous(), values.new_empty(total, *values.shape[1:])
    args = out.data_ptr() // 4, values.data_ptr() // 4, values.numel() // values.shape[0]
    launch(_copy_runs, offsets, starts.contiguous().numpy(), *args)
    return out
