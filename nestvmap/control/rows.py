"""The slices along one dim of every example as a batch of their own, and the way back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.grid import grid_of
from nestvmap.batching.layout import batched, reorder, to_fixed, to_ragged
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, constant_size, make_size
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, wrap
from nestvmap.nested import Jagged, Partition, layout


def as_size(run: Pass, n: Any) -> Size:
    return n if type(n) is Size else constant_size(run, n)


def rows_of(x: Tensor, dim: int, n: Size) -> Tensor | Jagged:
    """The `n` slices of each example along `dim`, one example after another."""
    x = to_ragged(batched(x), dim, n)
    others = tuple(a for a in x.axes if a != dim)
    packed = reorder(x, (dim, *others)).packed
    if not others:
        return packed
    owners = n.partition.owners(n.run.host)
    with _torch.lasting():
        partitions = [Partition(x.dims[a].values[owners]) for a in others]
    return Jagged(*layout.assemble(packed, partitions, tuple(a - (a > dim) for a in others)))


def stacked(rows: Tensor | Jagged, n: Size, fixed: bool) -> BatchedNested:
    """Each example's `n` slices stacked along a new dim 0, which is `fixed` or ragged."""
    run = n.run
    if isinstance(rows, Tensor):
        x = wrap(run, rows, (n, *rows.shape[1:]), (0,))
    else:
        packed, dims, axes, _ = rows._parts
        sizes = [_of_examples(d, n) if isinstance(d, Partition) else d for d in dims]
        x = wrap(run, packed, (n, *sizes), (0, *[a + 1 for a in axes]))
    return to_fixed(x, [0]) if fixed else x


def _of_examples(of_rows: Partition, n: Size) -> Size:
    run = n.run
    if not n.at_least(1):
        raise Decline("an example has no slice to take a shape from")
    grid = grid_of(run, (n,))
    with _torch.lasting():
        lengths = of_rows.host[grid.offsets(run.host)[:-1]]
        if not torch.equal(lengths[grid.owners(run.host)], of_rows.host):
            raise Decline("the slices of one example differ in shape")
    return make_size(run, lengths)
