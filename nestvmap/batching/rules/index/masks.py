"""Ops whose result is as long as a mask has true elements, which makes a new ragged dim."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.arithmetic import product
from nestvmap.batching.layout import Frame, agree, as_size, batched, positions, to_ragged
from nestvmap.batching.registry import rule
from nestvmap.batching.rules.shape.reshape import reshaped
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import read_size
from nestvmap.batching.tensor import BatchedNested, wrap
from nestvmap.batching.toolkit.checks import require_all, require_shared
from nestvmap.batching.toolkit.creation import reserve_copy
from nestvmap.batching.toolkit.dims import as_sequence
from nestvmap.batching.toolkit.gathers import number_per_row, ramp
from nestvmap.batching.toolkit.per_example import has_many_rows, separately


def flat_ragged(x: Tensor) -> BatchedNested:
    """The elements in row-major order, along one ragged dim."""
    x = batched(x)
    reserve_copy(x)
    return to_ragged(x if x.ndim == 1 else reshaped(x, [product(x.dims)]), 0)


def _hits(mask: BatchedNested) -> BatchedNested:
    """The rows of `flat_ragged(mask).packed` that are true, as one vector for each example."""
    run = mask.run
    key = ("hits", id(mask.packed), mask.axes, *map(id, mask.dims))
    if key in run.cache:
        return run.cache[key][0]
    line = flat_ragged(mask)
    offsets = line.grid.offsets(line.device)
    if run.traced:
        running = torch.constant_pad_nd(line.packed.cumsum(0), (1, 0))
        size = read_size(run, running.index_select(0, offsets).diff())
        wanted = torch.arange(size.partition.total, device=line.device)
        hits = wrap(run, torch.searchsorted(running, wanted + 1) - 1, (size,), (0,))
        run.cache[key] = hits, mask.packed  # one mask gives one size, however often it is used
        return hits
    rows = line.packed.nonzero().view(-1)
    return wrap(run, rows, (read_size(run, torch.searchsorted(rows, offsets).diff()),), (0,))


def coordinates(mask: BatchedNested) -> list[BatchedNested]:
    """For each dim of a tensor, where along it the elements that are not zero are."""
    if mask.dtype != torch.bool:
        mask = mask.like(mask.packed != 0)
    hits, device = _hits(mask), mask.device
    grid = hits.grid
    if mask.axes:
        starts = product(mask.dims).partition.offsets(device).index_select(0, grid.owners(device))
    else:
        starts = grid.owners(device) * product(mask.dims)
    place, found = hits.packed - starts, []
    for size in reversed(mask.dims[1:]):
        n = number_per_row(size, grid, device)
        found.append(place % n)
        place = place // n
    return [hits.like(at) for at in reversed([*found, place])]


@rule("nonzero argwhere")
def nonzero(input: BatchedNested, *, as_tuple: bool = False) -> Any:
    if len(input.axes) > 1 and has_many_rows(input.dims, input.device):
        return separately(lambda x: x.nonzero(as_tuple=as_tuple), [input], [0])
    found = coordinates(input)
    if as_tuple:
        return tuple(found)
    packed = torch.stack([at.packed for at in found], 1)[:, : input.ndim]
    return wrap(input.run, packed, (found[0].dims[0], input.ndim), (0,))


@rule("nonzero_static")
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    require_shared(fill_value)
    found = nonzero(batched(input))
    filler = torch.full((1, input.ndim), fill_value, device=input.device)
    wanted = batched(ramp(0, as_size(size), 1, input.device))
    return torch.cat([found, filler])[wanted.clamp(max=found.dims[0])]


@rule("torch.unravel_index")
def unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    sizes = as_sequence((shape,))
    if indices.dtype != torch.int64 or not all(isinstance(n, int) for n in sizes):
        raise Decline("the indices are not int64, or the sizes are not ints")
    rest: Tensor = batched(indices)
    found = []
    for n in map(as_size, reversed(sizes)):
        require_all(n > 0, "a size is not positive")
        found.append(rest % n)
        rest = rest // n
    return tuple(reversed(found))


@rule("masked_select", keeps_order=True)
def masked_select(input: Tensor, mask: Tensor) -> BatchedNested:
    if mask.dtype != torch.bool:
        raise Decline("the mask is not bool")
    frame = Frame.of([input, mask])
    if len(frame.axes) > 1 and has_many_rows(frame.dims, input.device):
        return separately(torch.masked_select, [input, mask], [0])
    hits = _hits(frame.wrap(frame.fill(mask)))
    return hits.like(flat_ragged(frame.wrap(frame.fill(input))).packed.index_select(0, hits.packed))


@rule("masked_scatter")
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> BatchedNested:
    if mask.dtype != torch.bool or source.dtype != input.dtype:
        raise Decline("the dtypes do not fit")
    frame = Frame.of([input, mask])
    hits = _hits(frame.wrap(frame.fill(mask)))
    values: Any = source.flatten()[positions(hits.dims[0], hits.device)]
    line = flat_ragged(frame.wrap(frame.fill(input)))
    packed = line.packed.scatter(0, hits.packed, agree(values.packed, hits.grid))
    return reshaped(line.like(packed), frame.dims)
