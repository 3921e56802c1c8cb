"""What the indexing rules share: from coordinates in one example to rows of the packed buffer."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.grid import Grid
from nestvmap.batching.layout import Frame, batched
from nestvmap.batching.number import Number
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, packed_of, wrap
from nestvmap.batching.toolkit.checks import require_all
from nestvmap.batching.toolkit.creation import reserve
from nestvmap.batching.toolkit.dims import permuted, shape_of, with_dim_replaced
from nestvmap.batching.toolkit.per_example import has_many_rows, moved
from nestvmap.kernels.reference import as_column
from nestvmap.kernels.transfer import upload

RECENT = 8  # this many facts about indices are kept
NARROW = 16  # rows up to this width are read faster column by column, if stored that way


def number_per_row(number: Any, grid: Grid, device: torch.device) -> Any:
    """A per-example number for each row of `grid`. A shared one stays as it is."""
    if not isinstance(number, Number):
        return number
    values = number.partition.on(device) if type(number) is Size else upload(number.values, device)
    return values.index_select(0, grid.owners(device)) if grid.sizes else values


def in_range(index: Tensor, n: Any, negative: bool = True, reads: bool = False) -> Tensor:
    """An index into a dim of size `n` as int64 from 0 up. Declines if it leaves its example.

    On a device that is asserted, as torch does, unless torch `reads` the index on the host.
    """
    if index.dtype not in (torch.int64, torch.int32):
        raise Decline("an index is not an integer tensor")
    x = batched(index) if type(n) is Size else index
    values, run = packed_of(x).long(), current()
    if not (values.is_cpu or run.traced or (n.at_least(1) if type(n) is Size else n)):
        require_all((n > 0) | (index.numel() == 0), "an empty dim is indexed")
    if type(n) is Size and _recall(x, n) is True and values is x.packed:  # type: ignore[attr-defined]
        return x
    size = n
    if type(n) is Size:
        n = as_column(number_per_row(n, x.grid, x.device), values.ndim)  # type: ignore[attr-defined]
    if not run.can_read(values) or not _within(values, n):
        if negative:
            values = torch.where(values < 0, values + n, values)
        check = run.require if reads else run.require_or_assert
        check((values >= 0) & (values < n), "an index is out of range")
    elif type(size) is Size:
        _remember(x, size, True)
    if run.traced:  # a compiler may read before it asserts
        values = values.clamp(max=n - 1).clamp(min=0)
    if type(x) is BatchedNested and values is x.packed:
        return x
    return x.like(values) if type(x) is BatchedNested else values


def _within(values: Tensor, n: Any) -> bool:
    """The common case, in few calls: nothing is negative or too large."""
    return not values.numel() or (int(values.min()) >= 0 and int((n - values).min()) > 0)


def _recall(index: Any, about: Any) -> Any:
    """Message passing uses each end of its edges many times, through a new view every time."""
    key = _key(index, about)
    return key and index.run.cache.get("indices", {}).get(key, (None,))[0]


def _remember(index: Any, about: Any, value: Any) -> None:
    """Holding the buffer keeps its address in use, and keeps the pass from writing into it."""
    if key := _key(index, about):
        recent = index.run.cache.setdefault("indices", {})
        recent[key] = value, index.packed.detach(), index.grid, about
        if len(recent) > RECENT:
            del recent[next(iter(recent))]


def _key(index: BatchedNested, about: Any) -> tuple[int, ...] | None:
    packed = index.packed
    if not index.run.can_read(packed) or _torch.unwrapped(packed) is not packed:
        return None
    if not index.axes or packed.dtype != torch.int64 or packed.numel() != packed.shape[0]:
        return None
    return packed.data_ptr(), packed.shape[0], packed.stride(0), id(index.grid), id(about)


def rows_of(x: BatchedNested, index: BatchedNested) -> Tensor:
    """The rows that an index in range addresses along the one ragged dim of `x`."""
    packed, grid = index.packed, x.grid
    if (rows := _recall(index, grid)) is not None:
        return rows.view(packed.shape)
    starts = grid.offsets(x.device).index_select(0, index.grid.owners(x.device))
    with _torch.lasting() if _key(index, grid) else contextlib.nullcontext():
        rows = packed + as_column(starts, packed.ndim)
    _remember(index, grid, rows)
    return rows


def as_dense_stack(x: BatchedNested, dim: int) -> Tensor | None:
    """(batch, n, *fixed dims), if `dim` is the one ragged dim and is n in every example."""
    if x.axes != (dim,) or (n := x.dims[dim].constant) is None:
        return None
    return x.packed.unflatten(0, (x.run.count, n))


def map_index(f: Callable[..., Tensor], length: Any, device: torch.device, *numbers: Any) -> Any:
    """`f(arange(length), *numbers)`, where the length and the numbers may each be a `Size`."""
    if type(length) is Size:
        index = wrap(length.run, length.partition.positions(device), (length,), (0,))
    elif any(type(k) is Size for k in numbers):
        index = batched(torch.arange(length, device=device))
    else:
        return f(torch.arange(length, device=device), *numbers)
    grid, at = index.grid, index.packed
    spread = (
        as_column(number_per_row(k, grid, device), at.ndim) if type(k) is Size else k
        for k in numbers
    )
    values = f(at, *spread)
    return index if values is at else index.like(values)


def ramp(start: Any, length: Any, step: Any, device: torch.device) -> Any:
    """`start + step * arange(length)`, where any of the three may be a `Size`."""

    def line(at: Tensor, start: Any, step: Any) -> Tensor:
        at = at if type(step) is int and step == 1 else at * step
        return at if type(start) is int and start == 0 else at + start

    return map_index(line, length, device, start, step)


def take_along(x: Tensor, dim: int, index: Tensor) -> Any:
    """`x` with `dim` replaced by the dims of `index`, which is int64 and known to be in range."""
    dims = with_dim_replaced(shape_of(x), dim, *shape_of(index))
    if type(x) is BatchedNested or type(index) is BatchedNested:
        reserve(Frame(current(), dims), x.dtype.itemsize)
    images = type(x) is BatchedNested and len(x.axes) > 1 and index.device == x.device
    if images and index.ndim == 1 and has_many_rows(dims, x.device):
        return moved(torch.index_select, [x, dim, index], dims, x.axes)  # type: ignore[attr-defined]
    if (
        type(x) is BatchedNested
        and type(index) is BatchedNested
        and (x.axes, index.axes, index.ndim, index.device) == ((dim,), (0,), 1, x.device)
    ):
        return wrap(x.run, rows_at(x, rows_of(x, index)), dims, x.axes)
    if type(x) is not BatchedNested and type(index) is BatchedNested and not dim:
        packed = x.index_select(0, index.packed.flatten().to(x.device))
        packed = packed.view(*index.packed.shape, *x.shape[1:])
        return wrap(index.run, packed, dims, index.axes)
    return take(x, {dim: index}, dim)


def rows_at(x: BatchedNested, rows: Tensor) -> Tensor:
    """On the CPU `index_select` calls a copy for each row that is not contiguous, as in (2, E*)."""
    packed = x.packed
    if x.run.can_read(packed) and packed.ndim == 2 and packed.stride(1) > 1:
        width = packed.shape[1]
        if width <= NARROW:
            return packed.T.gather(1, rows.expand(width, -1)).T
    return packed.index_select(0, rows)


def take(x: Tensor, indices: dict[int, Tensor], place: int) -> Any:
    """`x` read at int64 indices, given by dim, that are known to be in range.

    The indices broadcast to one shape. In the result, that shape comes after the first `place` of
    the dims that are not indexed.
    """
    axes = x.axes if type(x) is BatchedNested else ()
    if not any(d in axes or type(i) is BatchedNested for d, i in indices.items()):
        return _take_shared(x, indices, place)
    run, device, dims = current(), x.device, shape_of(x)
    picked = Frame.of(list(indices.values()))
    # One address for each index and each place in the ragged dims that remain. The indices' ragged
    # dims lie in memory where the dim that they read did.
    kept = [a for a in axes if a not in indices]
    cut = next((k for k, a in enumerate(axes) if a in indices), len(kept))
    order = [*range(cut), *(len(kept) + a for a in picked.axes), *range(cut, len(kept))]
    frame = Frame(run, [*(dims[a] for a in kept), *picked.dims], order)
    grid, fixed = frame.grid, [d for d in picked.dims if type(d) is not Size]
    others = [d for d in range(x.ndim) if d not in indices and d not in axes]
    reserve(frame, math.prod(dims[d] for d in others) * x.dtype.itemsize)
    at = {d: frame.place(i).to(device) for d, i in indices.items()}
    direct = [d for d in indices if d not in axes]
    key = [at[d] for d in direct]
    if type(x) is BatchedNested:
        for k, a in enumerate(kept):
            at[a] = as_column(grid.coordinate(order.index(k), device), len(fixed) + 1)
        owners = as_column(grid.owners(device), len(fixed) + 1)
        key.insert(0, x.grid.locate(owners, [at[a] for a in axes]))
        source = x.packed.movedim([x.physical(d) for d in direct], list(range(1, len(key))))
    else:
        source = x.movedim(direct, list(range(len(key))))
    if len(key) == 1:
        rows = key[0].expand(grid.total, *fixed).flatten()
        packed = source.index_select(0, rows).view(grid.total, *fixed, *source.shape[1:])
    else:
        packed = source[tuple(key)]
    out = wrap(run, packed, [*frame.dims, *(dims[d] for d in others)], frame.axes)
    now = {d: k for k, d in enumerate(kept)} | {d: k for k, d in enumerate(others, len(frame.dims))}
    wanted = [now[d] for d in sorted(now)]
    wanted[place:place] = range(len(kept), len(frame.dims))
    return out if wanted == sorted(wanted) else permuted(out, wanted)


def _take_shared(x: Tensor, indices: dict[int, Tensor], place: int) -> Tensor:
    """`take` where every example reads the same places of fixed dims."""
    if type(x) is not BatchedNested:
        read = x.movedim(list(indices), list(range(place, place + len(indices))))
        key: Any = (*(slice(None),) * place, *indices.values())
        return read[key]
    rest = [d for d in range(x.ndim) if d not in indices]
    before = 1 + sum(d not in x.axes for d in rest[:place])
    packed = _take_shared(x.packed, {x.physical(d): i for d, i in indices.items()}, before)
    rank = max(i.ndim for i in indices.values())
    dims = [x.dims[d] for d in rest]
    dims[place:place] = packed.shape[before : before + rank]
    axes = tuple(k + rank * (k >= place) for k in map(rest.index, x.axes))
    return wrap(x.run, packed, dims, axes)
