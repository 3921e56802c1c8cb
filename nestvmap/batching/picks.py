"""Per-example tensors whose buffer is made only when something reads it.

In a pass over all pairs, many examples have the same query or the same document. A `Pick` keeps
each distinct one once, and a `Crossed` keeps a product of two sides as all rows by all rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _autograd, _torch
from nestvmap.batching.grid import grid_of
from nestvmap.batching.layout import to_fixed
from nestvmap.batching.narrowing import take
from nestvmap.batching.size import Size, constant_size, make_size
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, blank, pending, wrap
from nestvmap.kernels.segment import copy_runs
from nestvmap.kernels.transfer import upload
from nestvmap.nested import Jagged, Partition

MOST_WASTE = 4  # all rows by all rows may be this many times the pairs that are wanted


@dataclass
class Pick:
    """Example `i` has `source[index[i]]`. As a size, `index` narrows with its pass."""

    source: Tensor | Jagged
    index: Size

    @property
    def buffer(self) -> Tensor:
        return self.source.values() if isinstance(self.source, Jagged) else self.source

    def gather(self) -> Tensor:
        batch = take(self.source, self.index.values)
        return batch.values() if isinstance(batch, Jagged) else batch

    def compact(self) -> Pick:
        """Drop what no example has. Equal indices are then one object."""
        run, index = self.index.run, self.index
        index = index if index.canonical is None else index.canonical
        if (key := ("distinct", id(index))) not in run.cache:
            with _torch.lasting():
                used, places = index.values.unique(return_inverse=True)
            run.cache[key] = used, make_size(run, places)
        used, self.index = run.cache[key]
        if len(used) < len(self.source):
            with _autograd.where_made(self.buffer):
                self.source = take(self.source, used)
        return self


def picked(source: Tensor | Jagged, index: Size) -> BatchedNested:
    if isinstance(source, Tensor):
        return _deferred(index.run, Pick(source, index), source.shape[1:], ())
    with _torch.lasting():
        size = lambda d: make_size(index.run, d.host[index.values])
        dims = [size(d) if isinstance(d, Partition) else d for d in source._dims]
    return _deferred(index.run, Pick(source, index), dims, source._axes)


def _deferred(run: Pass, how: Any, dims: Sequence[Any], axes: tuple[int, ...]) -> BatchedNested:
    x = blank(run, dtype := how.buffer.dtype, device := how.buffer.device)
    vars(x).update(run=run, pending=how, dims=tuple(dims), axes=axes)
    vars(x).update(dtype=dtype, device=device, ndim=len(dims))
    return x


def converted(x: BatchedNested, dtype: Any) -> BatchedNested:
    """`x.to(dtype)`, which leaves a pick one."""
    if type(pending(x)) is not Pick:
        return x.like(x.packed.to(dtype))
    pick = consume(x).compact()
    return _deferred(x.run, Pick(pick.source.to(dtype), pick.index), x.dims, x.axes)


def consume(x: BatchedNested) -> Any:
    """How `x` is pending, for an op that takes that in place of its buffer."""
    x.may_be_operand = True  # `autograd.grad` by its buffer would miss this use
    return x.pending


@dataclass
class Side:
    """The rows that the distinct items of one operand have in a product."""

    rows: Partition
    index: Size

    def lines(self) -> tuple[Tensor, Tensor]:
        """For each row of each example, on the host: its example, and its place among `rows`."""
        host, at = self.index.run.host, self.index.values
        own = Partition(self.rows.host[at])
        owners = own.owners(host)
        return owners, self.rows.offsets(host)[at][owners] + own.positions(host)


@dataclass
class Crossed:
    """Each example has the block of `buffer` in which its two sides meet."""

    buffer: Tensor
    sides: tuple[Side, Side]

    def gather(self) -> Tensor:
        first, second = self.sides
        with _torch.lasting():
            owners, rows = first.lines()
            at, device = second.index.values[owners], self.buffer.device
            starts = rows * second.rows.total + second.rows.offsets(owners.device)[at]
            starts, lines = upload(starts, device), Partition(second.rows.host[at])
        return copy_runs(self.buffer.reshape(-1), starts, lines.offsets(device), lines.total)

    def along(self, dim: int) -> Jagged:
        """A matrix for each item of one side, with all the rows of the other."""
        rows, whole = self.sides[dim].rows, self.buffer.t() if dim else self.buffer
        dims = (whole.shape[1], rows) if dim else (rows, whole.shape[1])
        return Jagged(whole[:], dims, (dim,), rows)

    def cut(self, reduced: Tensor, dim: int) -> Tensor:
        """Each example's rows of a result with one vector for each matrix of `along(dim)`."""
        with _torch.lasting():
            owners, rows = self.sides[1 - dim].lines()
            places = self.sides[dim].index.values[owners] * reduced[0].numel() + rows
        return reduced.reshape(-1).index_select(0, upload(places, reduced.device))


def product(a: Any, i: int, b: Any, j: int) -> BatchedNested | None:
    """Two matrices or vectors, contracted over `a`'s dim `i` and `b`'s dim `j`, as one product of
    all distinct rows. None unless both are picks, of which nearly all pairs are wanted.
    """
    if not (type(pending(a)) is type(pending(b)) is Pick and max(a.ndim, b.ndim) <= 2):
        return None
    if i in a.axes or j in b.axes or a.dims[i] != b.dims[j] or a.dtype != b.dtype:
        return None
    if not a.dtype.is_floating_point:
        return None
    run, (x, first), (y, second) = a.run, _matrix(a, i), _matrix(b, j)
    free = [t.dims[1 - k] if t.ndim == 2 else None for t, k in ((a, i), (b, j))]
    sizes = [n if type(n) is Size else constant_size(run, 1 if n is None else n) for n in free]
    grid = grid_of(run, sizes)
    if not 0 < len(x) * len(y) <= MOST_WASTE * grid.total:
        return None
    with _torch.lasting():
        pairs = (first.index.values * second.rows.count + second.index.values).unique()
    # The other pairs get gradients of zero, which would still bring in their NaN.
    if len(pairs) < first.rows.count * second.rows.count and not (x.sum() + y.sum()).isfinite():
        return None
    grid.reserve(x.itemsize)
    consume(a), consume(b)
    # Reductions are mostly over the last dim, and are fastest if that is outermost.
    out = _deferred(run, Crossed((y @ x.t()).t(), (first, second)), sizes, (0, 1))
    if all(type(n) is Size for n in free):
        return out
    out = to_fixed(out, [k for k in (1, 0) if type(free[k]) is not Size])
    dims = [n for n in free if n is not None]
    fixed = [n for n in dims if type(n) is not Size]
    return wrap(run, out.packed.reshape(len(out.packed), *fixed), dims)


def _matrix(x: BatchedNested, contracted: int) -> tuple[Tensor, Side]:
    pick = x.pending.compact()
    if isinstance(source := pick.source, Jagged):
        return source.values(), Side(source._rows, pick.index)
    matrices = source.movedim(contracted + 1, -1) if x.ndim == 2 else source[:, None]
    with _torch.lasting():
        rows = Partition(torch.full((len(source),), matrices.shape[1], device="cpu"))
    return matrices.flatten(0, 1), Side(rows, pick.index)
