"""Sorting and selection by rank. `kernels.order` says which of equal values is chosen."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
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
from nestvmap.batching.toolkit.dims import all_fixed, ragged_dims_in, reduced_dims
from nestvmap.batching.toolkit.lines import (
    element_at,
    fixed_dims,
    take_along,
    wrap_reduced,
)
from nestvmap.batching.toolkit.per_example import separately
from nestvmap.kernels.order import segment_argsort, segment_select, segment_topk
from nestvmap.kernels.thresholds import thresholds_for

_RADIX = 2**15  # torch sorts a vector of this many integers by another method than a matrix's rows


def can_match_ties(x: BatchedNested) -> bool:
    """Whether torch's own choice among equal values can be reproduced."""
    return thresholds_for(x.device).redo_ties and not x.run.traced


def in_order(lines: Lines, order: Tensor) -> Tensor:
    """The packed lines, each rearranged by its indices from `ranking`."""
    return take_along(lines, order, lines.partition)


def has_ties(lines: Lines, order: Tensor) -> Tensor:
    """(lines,): whether, for any index of the fixed dims, two elements are equal."""
    values = in_order(lines, order).detach()
    before = values.roll(1, 0)
    equal = (values == before) | (values.isnan() & before.isnan())
    equal = equal.flatten(1).any(1) if equal.ndim > 1 else equal
    repeats = equal & (lines.partition.positions(lines.x.device) > 0)
    return kernels.segment_sum(repeats.long(), lines.offsets) > 0


def require_order(x: BatchedNested) -> None:
    if x.dtype.is_complex:
        raise Decline("complex numbers have no order")


def ranking(lines: Lines, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that sort each line, packed as the lines are."""
    require_order(lines.x)
    return segment_argsort(lines.packed, lines.offsets, bool(descending), stable)


def _ties_depend_on_rank(x: BatchedNested, dim: int, stable: bool | None) -> bool:
    """Whether torch may order equal values otherwise if the lines are sorted together."""
    if stable or x.dtype.is_floating_point or not can_match_ties(x):
        return False
    n = x.dims[dim]
    return (n.partition.max if type(n) is Size else n) >= _RADIX


@rule("sort")
def sort(
    input: BatchedNested, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> Any:
    dim = input.wrap_dim(dim)
    if input.ndim and _ties_depend_on_rank(input, dim, stable):
        each = lambda x: x.sort(dim, descending)
        return torch.return_types.sort(separately(each, [input], ragged_dims_in(input.dims)))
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
    if dim not in input.axes or _ties_depend_on_rank(input, dim, stable):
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
    options = kept.offsets(device), kept.total, bool(largest), bool(sorted)
    index = segment_topk(lines.packed, lines.offsets, *options)
    values = take_along(lines, index, kept)
    parts = [wrap(x.run, agree(t, grid), dims, lines.x.axes) for t in (values, index)]
    values, index = (to_fixed(part, [] if size is k else [dim]) for part in parts)
    return torch.return_types.topk((values, index))


def select(op: str, lines: Lines, keepdim: bool, k: Tensor | None = None) -> Any:
    """The values and indices that this op gives for lines that are not empty."""
    require_order(lines.x)
    index = segment_select(lines.packed, lines.offsets, op, k)
    found = [lines.reduced(t, keepdim) for t in (element_at(lines, index), index)]
    return getattr(torch.return_types, op)(found)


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
    return select("kthvalue", lines, keepdim, ks)


@rule("mode")
def mode(input: BatchedNested, dim: int = -1, keepdim: bool = False) -> Any:
    dims = reduced_dims(input, dim)
    if all_fixed(input, dims):
        return select_fixed(torch.mode, input, dims, keepdim)
    require_nonempty(input.dims[d] for d in dims)
    return select("mode", Lines(input, dims), keepdim)
