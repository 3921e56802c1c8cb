"""Stacks of matrices whose leading dims broadcast, as the pair and attention kernels take them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.grid import grid_of
from nestvmap.batching.layout import Frame, agree, broadcast_size, to_fixed
from nestvmap.batching.size import Size, constant_size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested


class Stack:
    """The leading dims of several (..., rows, columns) shapes.

    The ragged ones make segments, and the fixed ones are merged into one dim of heads.
    """

    def __init__(self, shapes: Sequence[Sequence[Any]], device: torch.device) -> None:
        self.run, self.device = current(), device
        self.dims: list[Any] = [1] * (max(map(len, shapes)) - 2)
        for shape in shapes:
            for i in range(1, len(shape) - 1):
                if shape[-2 - i] is not self.dims[-i]:
                    self.dims[-i] = broadcast_size(self.dims[-i], shape[-2 - i])
        self.sizes = [d for d in self.dims if type(d) is Size]

    def ragged(self, size: Any) -> Size:
        return size if type(size) is Size else constant_size(self.run, size)

    def fold(self, x: Tensor, *last: Any, heads: int | None = None) -> Tensor:
        """`x` broadcast to (*the leading dims, *last), in the kernels' layout.

        That is (rows, heads, *the fixed dims of `last`). If given, `heads` replaces the size of the
        last leading dim.
        """
        leading = self.dims if heads is None else [*self.dims[:-1], heads]
        frame = Frame(self.run, (*leading, *last))
        packed = frame.fill(x)
        count = math.prod(d for d in leading if type(d) is not Size)
        return packed.reshape(packed.shape[0], count, *(d for d in last if type(d) is not Size))

    def offsets(self, *sizes: Size) -> Tensor:
        """Where each segment begins among rows over the leading dims and `sizes`."""
        grid = grid_of(self.run, [*self.sizes, *sizes])
        return grid.segments(len(self.sizes), self.device).offsets(self.device)

    def total(self, *sizes: Size) -> int:
        return grid_of(self.run, [*self.sizes, *sizes]).total

    def reserve(self, last: Sequence[Any], dtype: torch.dtype, heads: int | None = None) -> None:
        """Call before making a tensor of shape (*the leading dims, *last), or of so many heads."""
        if self.run.budget:
            fixed = [d for d in (*self.dims * (heads is None), *last) if type(d) is not Size]
            grid = grid_of(self.run, [*self.sizes, *(d for d in last if type(d) is Size)])
            grid.reserve(math.prod(fixed) * (heads or 1) * dtype.itemsize)

    def unfold(self, packed: Tensor, last: Sequence[Any], wanted: Sequence[Any]) -> BatchedNested:
        """The reverse of `fold`. Of `last`, the dims that are fixed in `wanted` become fixed."""
        frame = Frame(self.run, (*self.dims, *last))
        fixed = [d for d in frame.dims if type(d) is not Size]
        out = frame.wrap(agree(packed, frame.grid).reshape(packed.shape[0], *fixed))
        return to_fixed(out, [out.ndim - i for i in (1, 2) if type(wanted[-i]) is not Size])
