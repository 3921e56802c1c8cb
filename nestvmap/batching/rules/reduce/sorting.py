"""Sorting and selection by rank.

Unless asked to be stable, torch promises no order among equal values, but on the CPU its choice
depends only on the line. So there, the lines with a tie that matters go through torch's own op, in
one call for each length. On other devices and when compiled, ties are in index order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap import kernels
from nestvmap.batching.grid import grid_of
from nestvmap.batching.layout import Lines, agree, as_size, batched, to_fixed
from nestvmap.batching.registry import rule
from nestvmap.batching.rules.reduce.scans import along_fixed
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, constant_size
from nestvmap.batching.tensor import BatchedNested, wrap
from nestvmap.batching.toolkit.checks import require_nonempty
from nestvmap.batching.toolkit.dims import all_fixed, reduced_dims
from nestvmap.batching.toolkit.lines import (
    by_length,
    element_at,
    fixed_dims,
    on_padded,
    repeat_along_lines,
    wrap_reduced,
)
from nestvmap.kernels.reference import as_column
from nestvmap.kernels.thresholds import thresholds_for


def can_match_ties(x: BatchedNested) -> bool:
    """Whether torch's own choice among equal values can be reproduced."""
    return thresholds_for(x.device).redo_ties and not x.run.traced


def _last(dtype: torch.dtype, descending: bool) -> Any:
    """A value that nothing sorts after."""
    if dtype.is_floating_point:
        return -torch.inf if descending else torch.nan
    if dtype == torch.bool:
        return not descending
    return torch.iinfo(dtype).min if descending else torch.iinfo(dtype).max


def _line_starts(lines: Lines) -> Tensor:
    """(rows, 1, ...): the first row of each row's line."""
    return as_column(
        lines.offsets[:-1].index_select(0, lines.partition.owners(lines.x.device)),
        lines.packed.ndim,
    )


def in_order(lines: Lines, order: Tensor) -> Tensor:
    """The packed lines, each rearranged by its indices from `ranking`."""
    return lines.packed.gather(0, _line_starts(lines) + order)


def _equal(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan()) if a.is_floating_point() else a == b


def _repeats(lines: Lines, order: Tensor) -> Tensor:
    """Whether each element in sorted order equals the one before it in its line."""
    values = in_order(lines, order).detach()
    inside = as_column(lines.partition.positions(lines.x.device) > 0, values.ndim)
    return _equal(values, values.roll(1, 0)) & inside


def redo_ties(
    lines: Lines,
    tied: Tensor,
    op: Callable[[Tensor, int], Tensor],
    index: Tensor,
    starts: Tensor | None = None,
    k: Tensor | None = None,
) -> Tensor:
    """Recompute `index` with torch's own op for the lines that have a tie.

    `tied` is (lines, ...), and any true element marks its line. `op(block, k)` gives (lines, width,
    ...) indices for lines of one length. Those of a line are written from row `starts[line]` on, or
    to row `line` if there is no `starts`.
    """
    chosen = tied.flatten(1).any(1) if tied.ndim > 1 else tied
    if not chosen.any():
        return index
    plain, rows, found = lines.packed.detach(), [], []
    for group, block, key in by_length(lines, chosen, torch.zeros_like(chosen) if k is None else k):
        answer = op(plain[block], key)
        first = group if starts is None else starts[group]
        rows.append((first[:, None] + torch.arange(answer.shape[1], device=first.device)).flatten())
        found.append(answer.flatten(0, 1))
    return index.index_copy(0, torch.cat(rows), torch.cat(found))


def _any_in_line(flags: Tensor, offsets: Tensor) -> Tensor:
    return kernels.segment_sum(flags.long(), offsets) > 0


def has_ties(lines: Lines, order: Tensor) -> Tensor:
    """(lines,): whether, for any index of the fixed dims, two elements are equal."""
    repeats = _repeats(lines, order)
    return _any_in_line(repeats.flatten(1).any(1) if repeats.ndim > 1 else repeats, lines.offsets)


def ranking(lines: Lines, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that sort each line, packed as the lines are."""
    x, plain = lines.x, lines.packed.detach()
    if x.dtype.is_complex:
        raise Decline("complex numbers have no order")
    if not can_match_ties(x):  # by value, then by line
        rows = plain.argsort(dim=0, descending=descending, stable=True)
        owners = lines.partition.owners(x.device)[rows]
        return rows.gather(0, owners.argsort(dim=0, stable=True)) - _line_starts(lines)

    def sorter(stable: bool) -> Callable[..., Tensor]:
        return lambda block, *_: block.detach().argsort(dim=1, descending=descending, stable=stable)

    (order,) = on_padded(lines, _last(x.dtype, descending), lambda block: [sorter(True)(block)])
    if stable:
        return order
    return redo_ties(lines, has_ties(lines, order), sorter(False), order, lines.offsets)


@rule("sort")
def sort(
    input: BatchedNested, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> Any:
    dim = input.wrap_dim(dim)
    if dim not in input.axes:
        op = lambda packed, d: packed.sort(dim=d, descending=descending, stable=stable)
        return along_fixed(op, input, dim)
    lines = Lines(input, [dim])
    order = ranking(lines, descending, bool(stable))
    return torch.return_types.sort((lines.along(in_order(lines, order)), lines.along(order)))


@rule("argsort")
def argsort(
    input: BatchedNested, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Tensor:
    dim = input.wrap_dim(dim)
    if dim not in input.axes:
        return sort(input.like(input.packed.detach()), dim, descending, stable=stable).indices
    lines = Lines(input, [dim])
    return lines.along(ranking(lines, descending, stable))


@rule("msort")
def msort(input: BatchedNested) -> Tensor:
    return sort(input, 0).values


def _lines_with_rank(x: BatchedNested, dim: int, k: Any, least: int) -> tuple[Lines, Size]:
    """The lines along `dim`, and `k` as a size that is checked against their lengths."""
    if x.dtype == torch.bool or x.dtype.is_complex or not x.ndim:
        raise Decline("the input cannot be ranked")
    lines = Lines(x, [dim])
    size = k if type(k) is Size else constant_size(x.run, k)
    size.require_at_least(least, "k is too small")
    n = lines.x.dims[dim]
    if size.high is None or not n.at_least(size.high):
        x.run.require(size.values <= n.values, "k is larger than an example")
    return lines, size


def _leading(lines: Lines, count: int, largest: bool) -> list[Tensor]:
    """Like `ranking`, but only each line's first `count`; and whether each ties with the next."""

    def top(block: Tensor) -> list[Tensor]:
        width = block.shape[1]
        values, index = block.detach().topk(min(count + 1, width), 1, largest)
        rest = (0, 0) * (block.ndim - 2)
        tied = _equal(values[:, :-1], values[:, 1:])
        return [F.pad(t, (*rest, 0, width - t.shape[1])) for t in (index, tied)]

    return on_padded(lines, _last(lines.x.dtype, largest), top)


@rule("topk")
def topk(input: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    x, k = batched(input), as_size(k)
    dim, device = x.wrap_dim(dim), x.device
    if dim not in x.axes and type(k) is not Size and x.ndim:
        return along_fixed(lambda packed, d: packed.topk(k, d, largest, sorted), x, dim)
    lines, size = _lines_with_rank(x, dim, k, 0)
    dims = (*lines.x.dims[:dim], size, *lines.x.dims[dim + 1 :])
    grid = grid_of(x.run, [dims[a] for a in lines.x.axes])
    kept = grid.segments(len(lines.outer), device)
    starts = lines.offsets.index_select(0, kept.owners(device))
    rows = starts + kept.positions(device)
    if can_match_ties(x):
        index, tied = (t.index_select(0, rows) for t in _leading(lines, size.high or 0, largest))
        offsets = kept.offsets(device)
        tied = _any_in_line(tied if sorted else torch.ones_like(tied), offsets)
        op = lambda block, k: block.topk(k, 1, largest, sorted).indices
        index = redo_ties(lines, tied, op, index, offsets, kept.host)
    else:
        index = ranking(lines, largest).index_select(0, rows)
    values = lines.packed.gather(0, as_column(starts, index.ndim) + index)
    parts = [wrap(x.run, agree(t, grid), dims, lines.x.axes) for t in (values, index)]
    values, index = (to_fixed(part, [] if size is k else [dim]) for part in parts)
    return torch.return_types.topk((values, index))


def at_rank(lines: Lines, order: Tensor, rank: Tensor) -> Tensor:
    """From a `ranking`, the index of the element of each line that has this rank."""
    rows = as_column(lines.offsets[:-1], order.ndim) + rank
    return order.gather(0, rows.expand(rows.shape[0], *order.shape[1:]))


def values_and_indices(result: Any, lines: Lines, index: Tensor, keepdim: bool) -> Any:
    return result([lines.reduced(t, keepdim) for t in (element_at(lines, index), index)])


def select_fixed(op: Callable[..., Any], x: BatchedNested, dims: list[int], keepdim: bool) -> Any:
    packed, (where,) = fixed_dims(x, dims)
    out = op(packed, where, keepdim)
    return type(out)([wrap_reduced(x, dims, keepdim, part) for part in out])


@rule("kthvalue")
def kthvalue(input: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    x, k = batched(input), as_size(k)
    dims = reduced_dims(x, dim)
    if all_fixed(x, dims) and type(k) is not Size:
        return select_fixed(lambda t, *rest: t.kthvalue(k, *rest), x, dims, keepdim)
    lines, size = _lines_with_rank(x, x.wrap_dim(dim), k, 1)
    owners = lines.x.grid.outer(len(lines.outer)).owners(x.device)
    ks = size.partition.on(x.device).index_select(0, owners)
    rank = as_column(ks - 1, lines.packed.ndim).clamp_min(0)
    index = at_rank(lines, ranking(lines), rank)
    if can_match_ties(x):
        equal = _equal(lines.packed, repeat_along_lines(lines, element_at(lines, index).detach()))
        tied = kernels.segment_sum(equal.long(), lines.offsets) > 1
        op = lambda block, k: block.kthvalue(k, 1, True).indices
        index = redo_ties(lines, tied, op, index, k=ks)
    return values_and_indices(torch.return_types.kthvalue, lines, index, keepdim)


@rule("mode")
def mode(input: BatchedNested, dim: int = -1, keepdim: bool = False) -> Any:
    dims = reduced_dims(input, dim)
    if all_fixed(input, dims):
        return select_fixed(torch.mode, input, dims, keepdim)
    require_nonempty(input.dims[d] for d in dims)
    lines = Lines(input, dims)
    order = ranking(lines)
    # The smallest of the most frequent values is where the count of repeats first peaks.
    rows = as_column(torch.arange(order.shape[0], device=input.device), order.ndim)
    run_start = rows.masked_fill(_repeats(lines, order), 0).cummax(0).values
    repeats, rank = kernels.segment_max(rows - run_start, lines.offsets)
    index = at_rank(lines, order, rank)
    if can_match_ties(input):
        tied = (repeats > 0) | _any_in_line(lines.packed.isnan(), lines.offsets)
        index = redo_ties(lines, tied, lambda block, _: block.mode(1, True).indices, index)
    return values_and_indices(torch.return_types.mode, lines, index, keepdim)
