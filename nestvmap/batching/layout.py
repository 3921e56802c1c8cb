"""The moves that rules are made of: reorder rows, trade fixed dims for ragged ones, broadcast."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap import kernels
from nestvmap._compat import _torch
from nestvmap.batching.grid import Grid, grid_of
from nestvmap.batching.number import Number
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, constant_size, make_size, read_size, require_same, same
from nestvmap.batching.state import Pass, current
from nestvmap.batching.tensor import BatchedNested, dense, wrap
from nestvmap.kernels.segment import copy_runs
from nestvmap.kernels.transfer import take, upload
from nestvmap.nested import Partition

FEW_ROWS = 512  # up to here, starting a kernel takes longer than following an index


def batched(x: Any, device: torch.device | None = None) -> BatchedNested:
    """Any tensor or per-example number as a per-example tensor. A shared one is not copied."""
    if type(x) is BatchedNested:
        return x
    run = current()
    if isinstance(x, Number):
        return dense(run, upload(x.values, device or run.device))
    return dense(run, x.expand(run.count, *x.shape))


def positions(n: Size, device: torch.device) -> BatchedNested:
    """`arange(n)`, from the partition's cache."""
    n.require_at_least(0, "a size is negative")
    return wrap(n.run, n.partition.positions(device), (n,), (0,))


def as_size(x: Any) -> Any:
    """A size argument as an int or a `Size`; it may be given as a one-element integer tensor."""
    if type(x) is Size:
        return x
    if type(x) is not BatchedNested:
        return +x if isinstance(x, Number) and isinstance(x, int) else x.__index__()
    if x.dtype.is_floating_point or x.dtype.is_complex or not same(x.numel(), 1):
        raise Decline("a size is not an integer")
    return read_size(x.run, x.packed.reshape(-1).long(), (None, None))


def reorder(x: BatchedNested, axes: Sequence[int]) -> BatchedNested:
    """The same tensor with its ragged dims in this order in memory."""
    axes = tuple(axes)
    if axes == x.axes:
        return x
    grid = grid_of(x.run, [x.dims[a] for a in axes])
    return wrap(x.run, spread(x.packed, tuple(map(axes.index, x.axes)), grid), x.dims, axes)


def spread(packed: Tensor, kept: tuple[int, ...], grid: Grid) -> Tensor:
    """Rows over the sizes `grid.sizes[k] for k in kept`, repeated and arranged to fill `grid`."""
    device, depth = packed.device, len(kept)
    if depth < len(grid.sizes) and grid.run.budget and grid.run.depth:
        grid.reserve(packed.nbytes // max(packed.shape[0], 1))
    if kept == tuple(range(depth)):
        if depth == len(grid.sizes):
            return agree(packed, grid)
        segments = grid.segments(depth, device)
        few = grid.run.can_read(packed) and grid.total <= FEW_ROWS
        if few and packed.itemsize > 2:  # in half precision the gradient would add up badly
            return packed.index_select(0, segments.owners(device))
        packed = agree(packed, grid.outer(depth))
        return kernels.segment_broadcast(packed, segments.offsets(device), grid.total)
    if kept == (1, 0) and len(grid.sizes) == 2:
        m, n = (size.partition.offsets(device) for size in grid.sizes)
        return kernels.pair_transpose(agree(packed, grid), n, m, grid.offsets(device))
    if depth < len(grid.sizes) and kept[-1] == len(grid.sizes) - 1:
        lines = grid.segments(kept[-1], device).offsets(device)  # whole lines move together
        return copy_runs(packed, grid.line_starts(kept, device), lines, grid.total)
    return packed.index_select(0, grid.project(kept, device))


def agree(packed: Tensor, grid: Grid) -> Tensor:
    """Tell a compiler what is true by construction: `packed` has the grid's number of rows."""
    if grid.run.traced:
        _torch.check(packed.shape[0] == grid.total)
    return packed


def to_ragged(x: BatchedNested, dim: int, size: Size | None = None) -> BatchedNested:
    """The same tensor with `dim` ragged (innermost, if it was fixed) and of `size`, if given."""
    if size is not None:
        require_same(x.dims[dim], size)
    elif dim in x.axes:
        return x
    else:
        size = constant_size(x.run, x.dims[dim])
    dims = (*x.dims[:dim], size, *x.dims[dim + 1 :])
    if dim in x.axes:
        out = wrap(x.run, x.packed, dims, x.axes)
    else:
        out = wrap(x.run, x.packed.movedim(x.physical(dim), 1).flatten(0, 1), dims, (*x.axes, dim))
    agree(out.packed, out.grid)
    return out


def to_fixed(x: BatchedNested, dims: Iterable[int]) -> BatchedNested:
    """The same tensor with these dims fixed. Declines if one really differs between examples."""
    for dim in dims:
        if dim in x.axes:
            k = x.dims[dim].constant
            if k is None:
                raise Decline(f"dim {dim} is ragged")
            axes = tuple(a for a in x.axes if a != dim)
            x = reorder(x, (*axes, dim))
            rows = x.grid.outer(len(axes)).total
            packed = x.packed.unflatten(0, (rows, k)).movedim(1, x.physical(dim))
            x = wrap(x.run, packed, (*x.dims[:dim], k, *x.dims[dim + 1 :]), axes)
    return x


class Lines:
    """`x` arranged so that each line along `dims`, all made ragged, is a segment of `packed`.

    Several dims run row-major in the order given. `packed` is (rows, *the other fixed dims).
    """

    def __init__(self, x: BatchedNested, dims: Sequence[int]) -> None:
        self.original, self.dims = x, tuple(dims)
        depth = len(x.axes) - len(self.dims)
        if x.axes[depth:] != self.dims:
            for dim in dims:
                x = to_ragged(x, dim)
            x = reorder(x, [a for a in x.axes if a not in self.dims] + list(dims))
            depth = len(x.axes) - len(self.dims)
        self.x, self.packed, self.outer = x, x.packed, x.axes[:depth]
        self.partition: Partition = x.grid.segments(depth, x.device)

    @property
    def offsets(self) -> Tensor:
        return self.partition.offsets(self.x.device)

    def along(self, packed: Tensor) -> BatchedNested:
        """A result with one value for each of x's."""
        out = self.x.like(packed)
        if self.x is self.original:
            return out
        return to_fixed(out, [d for d in self.dims if d not in self.original.axes])

    def reduced(self, packed: Tensor, keepdim: bool = False) -> BatchedNested:
        """A result with one value for each line: (segments, *the other fixed dims)."""
        x, gone = self.x, self.dims
        if x.run.traced:
            agree(packed, x.grid.outer(len(self.outer)))
        if keepdim:
            dims = [1 if i in gone else d for i, d in enumerate(x.dims)]
            fixed = [d for d in dims if type(d) is not Size]
            return wrap(x.run, packed.reshape(packed.shape[0], *fixed), dims, self.outer)
        dims = [d for i, d in enumerate(x.dims) if i not in gone]
        return wrap(x.run, packed, dims, axes_without(self.outer, gone))


def axes_without(axes: tuple[int, ...], gone: Sequence[int]) -> tuple[int, ...]:
    """Where these dims are once the dims `gone` have been removed."""
    if not axes or not gone or max(axes) < min(gone):
        return axes
    return tuple([a - sum([g < a for g in gone]) for a in axes])


class Frame:
    """A shape and an order of its ragged dims, to which operands are broadcast."""

    def __init__(self, run: Pass, dims: Sequence[Any], axes: Sequence[int] | None = None) -> None:
        self.run, self.dims = run, tuple(dims)
        first = tuple(axes or ())  # the rest follow in their own order
        rest = [i for i, d in enumerate(self.dims) if type(d) is Size and i not in first]
        self.axes = (*first, *rest)

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> Frame:
        """The frame that these tensors broadcast to. The pass narrows if it is too large."""
        rank = max([t.ndim for t in tensors])
        dims: list[Any] = [1] * rank
        axes: tuple[int, ...] = ()
        for t in tensors:
            shift = rank - t.ndim
            for i, d in enumerate(t.dims if type(t) is BatchedNested else t.shape, shift):
                if d is not dims[i]:
                    dims[i] = broadcast_size(dims[i], d)
            if type(t) is BatchedNested and len(t.axes) > len(axes):
                axes = tuple([a + shift for a in t.axes]) if shift else t.axes
        ragged = [i for i, d in enumerate(dims) if type(d) is Size]
        frame = Frame(current(), dims, axes if sorted(axes) == ragged else ragged)
        if frame.run.budget and frame.run.depth:
            width = math.prod([d for d in dims if type(d) is not Size]) * tensors[0].dtype.itemsize
            shared = [t.numel() * t.dtype.itemsize for t in tensors if type(t) is not BatchedNested]
            frame.grid.reserve(width, max(shared, default=0))
        return frame

    @property
    def grid(self) -> Grid:
        return grid_of(self.run, [self.dims[a] for a in self.axes])

    def place(self, x: Tensor) -> Tensor:
        """`x` as a plain tensor that broadcasts against (rows, *the frame's fixed dims).

        A per-example one has all those dims; a shared one may lack the leading ones.
        """
        shift = len(self.dims) - x.ndim
        if shift < 0:
            raise Decline("a tensor has too many dims to broadcast")
        if type(x) is not BatchedNested:
            inside = [a - shift for a in self.axes if a >= shift]
            if all(x.shape[a] == 1 for a in inside):
                if len(inside) == x.ndim > 0:  # a scalar would promote otherwise
                    return x.reshape(1)
                return x.squeeze(inside) if inside else x
            x = batched(x)
        for i, (have, want) in enumerate(zip(x.dims, self.dims[shift:])):
            if have is not want:
                x = _stretch(x, i, want)
        if not shift and x.axes == self.axes and not self.run.traced:
            return x.packed
        packed = spread(x.packed, tuple([self.axes.index(a + shift) for a in x.axes]), self.grid)
        if not shift and len(x.axes) == len(self.axes):
            return packed
        fixed = [d for i, d in enumerate((1,) * shift + x.dims) if i not in self.axes]
        return packed.reshape(packed.shape[0], *fixed)

    def fill(self, x: Tensor) -> Tensor:
        """`place(x)`, expanded to exactly (rows, *the frame's fixed dims)."""
        return self.place(x).expand(self.grid.total, *(d for d in self.dims if type(d) is not Size))

    def wrap(self, packed: Tensor) -> BatchedNested:
        return wrap(self.run, packed, self.dims, self.axes)


def broadcast_size(a: Any, b: Any) -> Any:
    """The size that two dims broadcast to. In each example they are equal, or one is 1."""
    if type(a) is not Size:
        a, b = b, a
    if type(a) is not Size:
        if a != b and a != 1 and b != 1:
            raise Decline("the shapes do not broadcast")
        return b if a == 1 else a
    if same(a, b) or (type(b) is not Size and b == 1):
        return a
    run, other = a.run, b.values if type(b) is Size else b
    if run.traced and type(b) is Size:  # reuse a size that is already a broadcast of the other
        for x, y in ((a, b), (b, a)):
            if ("covers", id(x), id(y)) in run.cache:
                return x
    key = ("broadcast", *sorted((id(a), id(b)))) if type(b) is Size else ("broadcast", id(a), b, 0)
    if key not in run.cache:
        fits = (a.values == other) | (a.values == 1) | (other == 1)
        run.require(fits, "the shapes do not broadcast")
        if type(b) is not Size:
            return b
        size = run.cache[key] = make_size(
            run, torch.where(a.values == 1, other, a.values), (0, None)
        )
        run.cache["covers", id(size), id(a)] = run.cache["covers", id(size), id(b)] = True
    return run.cache[key]


def _stretch(x: BatchedNested, dim: int, want: Any) -> BatchedNested:
    """Make `dim` either a fixed 1 or exactly `want`."""
    have = x.dims[dim]
    if type(have) is not Size and have == 1:
        return x
    if same(have, want):
        return to_ragged(x, dim, want) if type(want) is Size else to_fixed(x, [dim])
    if type(have) is not Size:
        if type(want) is Size and x.run.traced:
            x.run.require(want.values == have, "the shapes do not broadcast")
            return _stretch(to_ragged(x, dim), dim, want)
        raise Decline("the shapes do not broadcast")
    # Some examples have length 1 here and repeat it; the others match.
    size = want if type(want) is Size else constant_size(x.run, want)
    x.run.require((have.values == size.values) | (have.values == 1), "the shapes do not broadcast")
    dims, device = (*x.dims[:dim], size, *x.dims[dim + 1 :]), x.device
    grid = grid_of(x.run, [dims[a] for a in x.axes])
    owners, at = grid.owners(device), [grid.coordinate(k, device) for k in range(len(x.axes))]
    k = x.axes.index(dim)
    at[k] = torch.minimum(at[k], take(have.partition.on(device), owners) - 1)
    out = wrap(x.run, x.packed.index_select(0, x.grid.locate(owners, at)), dims, x.axes)
    return out if type(want) is Size else to_fixed(out, [dim])


def expand(x: Tensor, dims: Sequence[Any], axes: Sequence[int] | None = None) -> BatchedNested:
    """`x` broadcast to exactly `dims`. Rows are repeated; fixed dims only get stride 0."""
    if axes is None and type(x) is BatchedNested:
        shift = len(dims) - x.ndim
        axes = [a + shift for a in x.axes if a + shift >= 0 and type(dims[a + shift]) is Size]
    frame = Frame(current(), dims, axes)
    return frame.wrap(frame.fill(x))
