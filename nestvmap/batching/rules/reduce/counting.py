"""Distinct values, searches in sorted values, and histograms."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap import kernels
from nestvmap.batching.arithmetic import larger
from nestvmap.batching.layout import (
    Lines,
    agree,
    as_size,
    batched,
    reorder,
    to_fixed,
    to_ragged,
)
from nestvmap.batching.number import Number
from nestvmap.batching.registry import Op, rule
from nestvmap.batching.rules.reduce.sorting import can_match_ties, in_order, ranking
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, read_size, require_same
from nestvmap.batching.tensor import BatchedNested, dense, wrap
from nestvmap.batching.toolkit.checks import decline_below, require_nonempty, require_shared
from nestvmap.batching.toolkit.dims import ragged_dims_in
from nestvmap.batching.toolkit.dtypes import is_inexact
from nestvmap.batching.toolkit.lines import calls_beat, doublings
from nestvmap.batching.toolkit.per_example import batch_of, examples_of, separately
from nestvmap.kernels.reference import as_column
from nestvmap.kernels.thresholds import note_calls
from nestvmap.kernels.transfer import take, true_places, widest_float

# What the batched forms cost beyond torch's own op, in passes over the elements.
_MERGING, _BISECTING, _BINNING = 48, 256, 32


def _lines_of_items(x: BatchedNested, dim: int | None) -> Lines:
    """One line per example: of its elements, or of its slices along `dim`."""
    if x.dtype.is_complex:
        raise Decline("the input is complex")
    if dim is None:
        return Lines(x, range(x.ndim))
    dim = x.wrap_dim(dim)
    x = to_fixed(x, [a for a in x.axes if a != dim])
    require_nonempty(n for d, n in enumerate(x.dims) if d != dim)
    return Lines(x, [dim])


def _distinct(
    lines: Lines, rows: Tensor | None, dim: int | None, return_inverse: bool, return_counts: bool
) -> Any:
    """Merge equal neighbours among the `rows` of each line; None is all rows as they are."""
    x, run, device = lines.x, lines.x.run, lines.x.device
    values = lines.packed if rows is None else lines.packed.index_select(0, rows)
    differs = values != values.roll(1, 0)
    differs = differs.flatten(1).any(1) if values.ndim > 1 else differs
    first = differs | (lines.partition.positions(device) == 0)
    size = read_size(run, kernels.segment_sum(first.long(), lines.offsets))
    starts = true_places(first, size.partition.total)
    dims = (size,) if dim is None else [size if d in x.axes else n for d, n in enumerate(x.dims)]
    out = [wrap(run, values.index_select(0, starts), dims)]
    if return_inverse:
        before = size.partition.offsets(device).index_select(0, lines.partition.owners(device))
        inverse = first.cumsum(0) - 1 - before
        inverse = inverse if rows is None else inverse.scatter(0, rows, inverse)
        if dim is None:
            out.append(lines.along(inverse))
        else:
            along = wrap(run, inverse, (x.dims[lines.dims[0]],))
            out.append(along if lines.dims[0] in lines.original.axes else to_fixed(along, [0]))
    if return_counts:
        counts = torch.cat([starts, lines.offsets[-1:]]).diff()
        out.append(wrap(run, agree(counts, out[0].grid), (size,)))
    return out[0] if len(out) == 1 else tuple(out)


def _distinct_separately(op: Op, x: BatchedNested, inverse: bool, counts: bool) -> Any:
    note_calls(x.run.count)
    found = [op(t, return_inverse=inverse, return_counts=counts) for t in examples_of(x)]
    if not (inverse or counts):
        return batch_of(found, [0])
    ragged = [[0], *[ragged_dims_in(x.dims)] * inverse, *[[0]] * counts]
    return tuple(map(batch_of, zip(*found), ragged))


@rule("unique")
def unique(
    input: BatchedNested,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    if dim is None and calls_beat(_MERGING, input):
        return _distinct_separately(torch.unique, input, return_inverse, return_counts)
    lines = _lines_of_items(input, dim)
    packed, owners = lines.packed.detach(), lines.partition.owners(input.device)
    has_nan = can_match_ties(input) and input.dtype.is_floating_point and bool(packed.isnan().any())
    if dim is None:  # each NaN is distinct, so their order shows in the inverse
        rows = ranking(lines, stable=not has_nan) + lines.offsets.index_select(0, owners)
    elif has_nan:
        raise Decline("slices with NaN have no order")
    else:
        rows = torch.arange(packed.shape[0], device=input.device)
        columns = packed.flatten(1).unbind(1) if packed.ndim > 1 else (packed,)
        for key in (*reversed(columns), owners):
            rows = rows[key[rows].argsort(stable=True)]
    return _distinct(lines, rows, dim, return_inverse, return_counts)


@rule("unique_consecutive")
def unique_consecutive(
    input: BatchedNested,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    if dim is None and calls_beat(_MERGING, input):
        return _distinct_separately(torch.unique_consecutive, input, return_inverse, return_counts)
    return _distinct(_lines_of_items(input, dim), None, dim, return_inverse, return_counts)


def _bisect(
    table: Tensor, low: Tensor, high: Tensor, values: Tensor, right: bool, n: Size
) -> Tensor:
    """Where `values` belong among the rows `low` to `high` of a table that ends in a spare row.

    The probes are torch's, so the answers agree even for NaN and for a table that is not sorted.
    """
    for _ in range(doublings(n)):
        middle = (low + high) >> 1
        probe = take(table, middle)
        left = (probe > values if right else probe >= values) | (low == high)
        low, high = low.where(left, middle + 1), middle.where(left, high)
    return low


def _with_spare(values: Tensor) -> Tensor:
    return torch.cat([values.detach().flatten(), values.new_zeros(1)])


def _common(table: Tensor, values: Any) -> tuple[BatchedNested, torch.dtype]:
    """`values`, which may be a number, as a per-example tensor; and the dtype to compare in."""

    def sample(x: Any) -> Any:
        if isinstance(x, Tensor):
            return torch.empty((0,) * min(x.ndim, 1), dtype=x.dtype, device=table.device)
        return x.kind(1) if isinstance(x, Number) else x

    dtype = torch.result_type(sample(table), sample(values))
    if dtype.is_complex or dtype == torch.bool:
        raise Decline("the values have no order")
    if not isinstance(values, (Tensor, Number)):
        values = torch.full((), values, dtype=dtype, device=table.device)
    values = batched(values, table.device)
    return values.like(values.packed.detach().to(dtype)), dtype


@rule("torch.searchsorted")
def searchsorted(
    sorted_sequence: Tensor,
    input: Any = None,
    *,
    self: Any = None,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> BatchedNested:
    if side not in (None, "right") and (side != "left" or right):
        raise Decline("side is invalid")
    right, table = right or side == "right", sorted_sequence
    x, dtype = _common(table, self if input is None else input)
    if sorter is not None:
        if sorter.dtype != torch.int64:
            raise Decline("the sorter is not int64")
        for have, want in zip(sorter.shape, table.shape, strict=True):
            require_same(have, want)
        table = table.gather(-1, sorter)
    if type(table) is not BatchedNested and table.ndim == 1:
        values = x.packed.contiguous()
        return x.like(torch.searchsorted(table.to(dtype), values, out_int32=out_int32, right=right))
    if calls_beat(_BISECTING, x) or calls_beat(_BINNING, table):

        def search(rows: Tensor, values: Tensor) -> Tensor:
            rows, values = rows.to(dtype).contiguous(), values.contiguous()
            return torch.searchsorted(rows, values, out_int32=out_int32, right=right)

        return separately(search, [table, x], ragged_dims_in(x.dims))
    table, last = batched(table), table.ndim - 1
    if last < 0 or (last and x.ndim != table.ndim):
        raise Decline("the ranks do not fit")
    given = x
    for d in range(last):  # make every leading dim ragged, so that both have the same lines
        table = to_ragged(table, d)
        x = to_ragged(x, d, table.dims[d])
    lines = Lines(reorder(table, sorted(table.axes)), [last])
    x = reorder(x, sorted(x.axes))
    line = x.grid.segments(last, x.device).owners(x.device)
    low, high = (
        as_column(t.index_select(0, line), x.packed.ndim)
        for t in (lines.offsets, lines.offsets[1:])
    )
    rows = _with_spare(lines.packed).to(dtype)
    found = _bisect(rows, low, high, x.packed, right, lines.x.dims[last]) - low
    found = found.expand(x.packed.shape).to(torch.int32 if out_int32 else torch.int64)
    return to_fixed(x.like(found.contiguous()), [d for d in range(last) if d not in given.axes])


@rule("torch.bucketize")
def bucketize(
    input: Any, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> BatchedNested:
    if boundaries.ndim != 1:
        raise Decline("the boundaries are not a vector")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@rule("torch.isin")
def isin(
    elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    operands = elements, test_elements
    if any(isinstance(t, bool) or getattr(t, "dtype", None) == torch.bool for t in operands):
        raise Decline("an operand is boolean")
    if not isinstance(test_elements, Tensor):
        return elements != test_elements if invert else elements == test_elements
    x, dtype = _common(test_elements, elements)
    if type(test_elements) is not BatchedNested:
        return x.like(torch.isin(x.packed, test_elements.detach().to(dtype), invert=invert))
    if calls_beat(_BISECTING, x, test_elements):
        op = lambda values, tests: torch.isin(values, tests.detach().to(dtype), invert=invert)
        return separately(op, [x, test_elements], ragged_dims_in(x.dims))
    lines = Lines(test_elements, range(test_elements.ndim))
    table, owners = _with_spare(in_order(lines, ranking(lines))).to(dtype), x.grid.owners(x.device)
    ends = lines.offsets[:-1] + kernels.segment_sum((~lines.packed.isnan()).long(), lines.offsets)
    low, high = (as_column(t.index_select(0, owners), x.packed.ndim) for t in (lines.offsets, ends))
    at = _bisect(table, low, high, x.packed, False, lines.x.grid.rows)
    found = (at < high) & (take(table, at) == x.packed)
    return x.like(~found if invert else found)


@rule("bincount")
def bincount(input: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> BatchedNested:
    x, least = batched(input), as_size(minlength)
    if x.ndim != 1 or is_inexact(x.dtype) or x.dtype == torch.bool:
        raise Decline("the input is not a vector of integers")
    if calls_beat(_BINNING, x) and (weights is None or x.grid.rows.at_least(1)):
        out = separately(torch.bincount, [x, weights, least], [0])
        return _fixed_at(least, out)
    lines, run, device = Lines(x, [0]), x.run, x.device
    ids, owners = lines.packed.long(), lines.partition.owners(device)
    run.require(ids >= 0, "an element is negative")
    if type(least) is Size:
        least.require_at_least(0, "minlength is negative")
    elif least < 0:
        raise Decline("minlength is negative")
    needed = ids.new_zeros(run.count).scatter_reduce(0, owners, ids + 1, "amax")
    size = larger(read_size(run, needed), least)
    amounts = torch.ones_like(ids)
    if weights is not None:
        decline_below(1, [x.dims[0]], "an empty example gives integers")
        if weights.ndim != 1 or weights.dtype.is_complex:
            raise Decline("the weights are not a real vector")
        amounts = to_ragged(batched(weights), 0, lines.x.dims[0]).packed
        amounts = amounts if amounts.dtype == torch.float32 else amounts.to(widest_float(device))
    bins = size.partition.offsets(device).index_select(0, owners) + ids.clamp_min(0)
    out = wrap(run, amounts.new_zeros(size.partition.total).index_add(0, bins, amounts), (size,))
    return _fixed_at(least, out)


def _fixed_at(least: Any, counts: BatchedNested) -> BatchedNested:
    """Counts that all have the length `minlength` are not ragged."""
    alike = type(least) is int and least and counts.dims[0].constant == least
    return to_fixed(counts, [0]) if alike else counts


@rule("histc")
def histc(input: BatchedNested, bins: int = 100, min: Any = 0, max: Any = 0) -> BatchedNested:
    require_shared(bins, min, max)
    if input.dtype not in (torch.float32, torch.float64) or bins < 1 or not min <= max:
        raise Decline("the dtype or the bins are not supported")
    if calls_beat(_BINNING, input):
        return separately(lambda x: x.detach().histc(bins, min, max), [input], [])
    lines, run = Lines(input, range(input.ndim)), input.run
    values, owners = lines.packed.detach(), lines.partition.owners(input.device)
    if min == max:  # each example's own range
        low, high = (
            f(values, lines.offsets).index_select(0, owners)
            for f in (kernels.segment_amin, kernels.segment_amax)
        )
        run.require(low.isfinite() & high.isfinite(), "the range is not finite")
        low, high = low - (low == high).to(low.dtype), high + (low == high).to(low.dtype)
    else:
        largest = torch.finfo(input.dtype).max
        if not -largest <= min < max <= largest or max - min <= abs(min) * 2**-23:
            raise Decline("the range is not finite, or too narrow for float32")
        low, high = (values.new_full((), edge) for edge in (min, max))
    inside = (values >= low) & (values <= high)
    # Equal values that are too large to be widened by 1 go to the middle.
    slot = ((values - low) * bins / (high - low)).where(low < high, bins // 2)
    slot = slot.where(inside, 0).long().clamp(0, bins - 1)
    counts = owners.new_zeros(run.count * bins).index_add(0, owners * bins + slot, inside.long())
    return dense(run, counts.view(run.count, bins).to(input.dtype))
