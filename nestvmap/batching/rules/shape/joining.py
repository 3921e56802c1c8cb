"""Ops that join tensors along a dim."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.grid import Grid, grid_of
from nestvmap.batching.layout import Frame, agree, batched, expand, to_ragged
from nestvmap.batching.plan import Plan, planned
from nestvmap.batching.registry import Op, decomposition, rule
from nestvmap.batching.rules.shape.views import unsqueeze
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, same
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, wrap
from nestvmap.batching.toolkit.checks import common_size
from nestvmap.batching.toolkit.creation import reserve
from nestvmap.batching.toolkit.dims import dim_from_left, shape_of, with_dim_replaced
from nestvmap.batching.toolkit.gathers import as_dense_stack, number_per_row
from nestvmap.batching.toolkit.per_example import has_many_rows, moved
from nestvmap.kernels.thresholds import thresholds_for

VIEWS_PER_CALL = 16  # a view that is handed to `cat` costs this much less than a call


def _have_same_rows(tensors: Sequence[Any]) -> bool:
    """Whether all are per-example tensors of one rank with the same rows."""
    x = tensors[0]
    for t in tensors:
        if type(t) is not BatchedNested or t.axes != x.axes or t.ndim != x.ndim:
            return False
        for a in x.axes:
            if t.dims[a] is not x.dims[a]:
                return False
    return True


@rule("torch.cat torch.concat torch.concatenate", keeps_order=True)
@planned
def cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    x = tensors[0]
    if type(x) is BatchedNested and -x.ndim <= dim < x.ndim:
        d = dim % x.ndim
        if d not in x.axes and x.ndim > 1 and _have_same_rows(tensors):
            shape = with_dim_replaced(x.dims, d, sum(t.dims[d] for t in tensors))
            return Plan(_joined, (torch.cat, x.physical(d), *tensors), shape, x.axes)
        if x.axes == (d,) and (out := _append(tensors, d)) is not None:
            return out
    rank = max(t.ndim for t in tensors)
    dtype = functools.reduce(torch.promote_types, {t.dtype for t in tensors})
    # An empty vector joins a tensor of any rank.
    parts = [t for t in tensors if t.ndim == rank or t.ndim != 1 or not same(shape_of(t)[0], 0)]
    if any(t.ndim != rank for t in parts):
        raise Decline("the ranks differ")
    dim = dim_from_left(parts[0], dim)
    dims = [
        functools.reduce(operator.add if d == dim else common_size, sizes)
        for d, sizes in enumerate(zip(*map(shape_of, parts)))
    ]
    axes = max((t.axes for t in parts if type(t) is BatchedNested), key=len, default=())
    frame = Frame(current(), dims, axes)
    reserve(frame, dtype.itemsize)
    if frame.axes[:1] == (dim,) and _runs_are_cheaper(frame.grid, dims, parts):
        packed = torch.cat([run for runs in zip(*(_runs(t, frame) for t in parts)) for run in runs])
    elif dim in frame.axes and has_many_rows(dims, x.device):
        packed = moved(lambda *ts: torch.cat(ts, dim), parts, dims, frame.axes).packed
    elif dim in frame.axes:
        packed = _interleave([to_ragged(batched(t), dim) for t in parts], dim, frame)
    else:
        pieces = [
            expand(t, with_dim_replaced(dims, dim, shape_of(t)[dim]), frame.axes).packed
            for t in parts
        ]
        packed = torch.cat(pieces, dim + 1 - sum(a < dim for a in frame.axes))
    return frame.wrap(packed if packed.dtype == dtype else packed.to(dtype))


def _joined(join: Op, dim: int, *buffers: Tensor) -> Tensor:
    return join(buffers, dim)


def _append(tensors: Sequence[Any], dim: int) -> BatchedNested | None:
    """The usual join along the one ragged dim, as of a cache and a new row. Otherwise None."""
    x = tensors[0]
    before, after, size = x.dims[:dim], x.dims[dim + 1 :], x.dims[dim]
    for t in tensors[1:]:
        if type(t) is not BatchedNested or t.ndim != x.ndim or t.axes not in ((), x.axes):
            return None
        if t.dims[:dim] != before or t.dims[dim + 1 :] != after:
            return None
        size = size + t.dims[dim]
    dims, grid = (*before, size, *after), grid_of(x.run, (size,))
    if size.constant is not None or not _runs_are_cheaper(grid, dims, tensors):
        return None
    grid.reserve(x.packed.shape[1:].numel() * x.dtype.itemsize)
    runs = [
        t.packed.split_with_sizes(t.dims[dim].partition.tolist())
        if t.axes
        else t.packed.movedim(dim + 1, 1).unbind()
        for t in tensors
    ]
    return wrap(x.run, torch.cat([run for own in zip(*runs) for run in own]), dims, x.axes)


def _runs_are_cheaper(grid: Grid, dims: Sequence[Any], parts: Sequence[Tensor]) -> bool:
    """Whether one `cat` of every example's own runs of rows beats a `cat` and a gather."""
    run = grid.run
    if run.traced:
        return False
    limits, width = thresholds_for(parts[0].device), 1
    for d in dims:
        width *= 1 if type(d) is Size else d
    if grid.rows.constant is not None and len(grid.sizes) == 1:  # it may be one dense `cat`
        return grid.rows.constant * width > limits.call_cost
    gather = limits.call_cost + grid.total * (width + limits.index_cost)
    return run.count * len(parts) * limits.call_cost < gather * VIEWS_PER_CALL


def _runs(part: Tensor, frame: Frame) -> Sequence[Tensor]:
    """Each example's rows of a part that is joined along the frame's outermost dim."""
    dim = frame.axes[0]
    if type(part) is not BatchedNested and len(frame.axes) == 1:
        return [part.movedim(dim, 0).contiguous()] * frame.run.count
    x = to_ragged(batched(part), dim)
    x = expand(x, with_dim_replaced(frame.dims, dim, x.dims[dim]), frame.axes)
    return x.packed.split_with_sizes(x.grid.rows.partition.tolist())


def _interleave(parts: list[BatchedNested], dim: int, frame: Frame) -> Tensor:
    """Join along a ragged dim: each part's rows go to their places among the frame's."""
    if len(frame.axes) == 1:
        blocks = [block for part in parts if (block := as_dense_stack(part, dim)) is not None]
        if len(blocks) == len(parts):
            return torch.cat(blocks, 1).flatten(0, 1)
    parts = [expand(x, with_dim_replaced(frame.dims, dim, x.dims[dim]), frame.axes) for x in parts]
    key: Any = frame.grid, frame.axes.index(dim), parts[0].device, *[x.grid for x in parts]
    known = frame.run.cache.get("last join")  # each layer of a model may make the same one
    if known is None or known[0] != key:
        with _torch.lasting():
            known = frame.run.cache["last join"] = key, _order(*key)
    return torch.cat([x.packed for x in parts]).index_select(0, known[1])


def _order(grid: Grid, k: int, device: torch.device, *parts: Grid) -> Tensor:
    """For each row of a join along `grid.sizes[k]`, its place among all the parts' rows."""
    places = []
    start: Any = 0
    for own in parts:
        at = [own.coordinate(j, device) for j in range(len(grid.sizes))]
        if type(start) is Size:
            at[k] = at[k] + number_per_row(start, own, device)
        places.append(grid.locate(own.owners(device), at))
        if len(places) < len(parts):
            start = start + own.sizes[k] if type(start) is Size else own.sizes[k]
    rows = torch.arange(grid.total, device=device)
    return rows.scatter(0, agree(torch.cat(places), grid), rows)


@rule("torch.stack", keeps_order=True)
@planned
def stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    x = tensors[0]
    if _have_same_rows(tensors):
        dim = x.wrap_dim(dim, extra=1)
        axes = tuple(a + (a >= dim) for a in x.axes)
        dims = (*x.dims[:dim], len(tensors), *x.dims[dim:])
        return Plan(_joined, (torch.stack, x.physical(dim), *tensors), dims, axes)
    if any(t.ndim != x.ndim for t in tensors):
        raise Decline("the ranks differ")
    lifted = [unsqueeze(t, dim) if type(t) is BatchedNested else t.unsqueeze(dim) for t in tensors]
    return cat(lifted, dim)


@rule("torch.hstack", keeps_order=True)
def hstack(tensors: Sequence[Tensor]) -> BatchedNested:
    parts = [torch.atleast_1d(t) for t in tensors]
    return cat(parts, 0 if parts[0].ndim == 1 else 1)


@rule("torch.vstack torch.row_stack", keeps_order=True)
def vstack(tensors: Sequence[Tensor]) -> BatchedNested:
    return cat([torch.atleast_2d(t) for t in tensors], 0)


@rule("torch.dstack", keeps_order=True)
def dstack(tensors: Sequence[Tensor]) -> BatchedNested:
    return cat([torch.atleast_3d(t) for t in tensors], 2)


@rule("torch.column_stack", keeps_order=True)
def column_stack(tensors: Sequence[Tensor]) -> BatchedNested:
    return cat([t if t.ndim > 1 else torch.atleast_1d(t).unsqueeze(1) for t in tensors], 1)


@decomposition("torch.block_diag")
def block_diag(*tensors: Tensor) -> Tensor:
    blocks = [torch.atleast_2d(t) for t in tensors]
    width, rows = sum(b.shape[1] for b in blocks), []
    left = 0
    for block in blocks:
        height, own = block.shape
        before, after = (block.new_zeros(height, k) for k in (left, width - left - own))
        rows.append(torch.cat([before, block, after], 1))
        left = left + own
    return torch.cat(rows)


@decomposition("torch.cartesian_prod")
def cartesian_prod(*tensors: Tensor) -> Tensor:
    if len(tensors) < 2 or any(t.ndim != 1 for t in tensors):
        raise Decline("the operands are not several vectors")
    return torch.stack([t.flatten() for t in torch.meshgrid(*tensors, indexing="ij")], 1)


@decomposition("torch.combinations")
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    if input.ndim != 1 or r < 1:
        raise Decline("the input is not a vector, or r is not positive")
    every = torch.arange(input.shape[0], device=input.device)
    chosen = every[:, None]
    for _ in range(r - 1):
        last = chosen[:, -1:]
        row, following = (last <= every if with_replacement else last < every).nonzero().unbind(1)
        chosen = torch.cat([chosen[row], following[:, None]], 1)
    return input[chosen]
