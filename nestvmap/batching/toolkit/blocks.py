"""Dense ops on whole ragged examples: stack them into blocks, and cut up the results.

`Blocks` pads examples of like size, which takes few calls but an index for every row. `Alike`
stacks examples of equal size, which takes more calls but only copies memory.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.grid import Grid, grid_of
from nestvmap.batching.size import Size, make_size
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, wrap
from nestvmap.batching.toolkit.lines import padded_width
from nestvmap.kernels.thresholds import note_calls, thresholds_for
from nestvmap.kernels.transfer import upload

STEPS_PER_DOUBLING = 2  # sizes in one block differ by at most a factor of 2 ** (1 / this)


class Blocks:
    """The examples, grouped so that each group pads these `sizes` to about what they are.

    A graph cannot have a varying number of groups, so when traced there is one.
    """

    def __init__(self, run: Pass, sizes: Sequence[Size], fixed: int = 0) -> None:
        """`fixed` is the largest fixed size that the op compares with the padded ones."""
        self.run, self.order = run, None
        self.counts: list[int] = [run.count]
        spare = fixed if run.traced else 0  # so that a graph knows which side is the longer one
        self.widths = {id(size): [padded_width(size.partition, run) + spare] for size in sizes}
        if run.traced or not sizes:
            return
        padded = run.count * math.prod(width for (width,) in self.widths.values())
        if padded <= thresholds_for(run.device).padding_elements:
            return
        key = torch.zeros_like(sizes[0].values)
        for size in sizes:
            step = (size.values.clamp_min(1).double().log2() * STEPS_PER_DOUBLING).ceil().long()
            key = key * (step.max() + 1) + step
        _, self.group, counts = key.unique(return_inverse=True, return_counts=True)
        self.counts, self.order = counts.tolist(), self.group.argsort(stable=True)
        note_calls(len(self.counts))
        for size in sizes:
            widest = torch.ones_like(counts).scatter_reduce(0, self.group, size.values, "amax")
            self.widths[id(size)] = widest.tolist()

    def _rows(self, grid: Grid, shapes: Sequence[Sequence[int]], device: torch.device) -> Tensor:
        """Where the grid's rows lie when each group's examples are padded to its shape."""
        owners = grid.owners(device)
        if self.order is None:
            rows = owners
            for k, width in enumerate(shapes[0]):
                rows = rows * width + grid.coordinate(k, device)
            return rows
        widths = self.group.new_tensor(shapes)[self.group]
        slots = widths.prod(1)[self.order]
        starts = (slots.cumsum(0) - slots)[self.order.argsort()]
        widths, starts = (upload(t, device)[owners] for t in (widths, starts))
        rows = torch.zeros_like(owners)
        for k in range(len(grid.sizes)):
            rows = rows * widths[:, k] + grid.coordinate(k, device)
        return rows + starts

    def stack(self, x: Tensor) -> list[Tensor]:
        """For each group, (examples, *dims) with zeros beyond each example. Shared stays shared."""
        if type(x) is not BatchedNested:
            return [x] * len(self.counts)
        if not x.axes and self.order is None:
            return [x.packed]
        shapes = [[self.widths[id(x.dims[a])][g] for a in x.axes] for g in range(len(self.counts))]
        spans = [count * math.prod(shape) for count, shape in zip(self.counts, shapes)]
        slots = x.packed.new_zeros(sum(spans), *x.packed.shape[1:])
        slots = slots.index_copy(0, self._rows(x.grid, shapes, x.device), x.packed)
        parts = [slots] if self.order is None else slots.split(spans)
        source, places = list(range(1, len(x.axes) + 1)), [a + 1 for a in x.axes]
        return [
            part.unflatten(0, (count, *shape)).movedim(source, places)
            for part, count, shape in zip(parts, self.counts, shapes)
        ]

    def cut(self, parts: Sequence[Tensor], last: Sequence[Any]) -> BatchedNested:
        """One (examples, *dims) for each group, as a tensor whose last dims have these sizes."""
        lead = parts[0].ndim - 1 - len(last)
        dims = [*parts[0].shape[1 : 1 + lead], *last]
        axes = tuple(i for i, d in enumerate(dims) if type(d) is Size)
        source, places = [a + 1 for a in axes], list(range(1, len(axes) + 1))
        shapes = [[part.shape[a] for a in source] for part in parts]
        slots = torch.cat([part.movedim(source, places).flatten(0, len(axes)) for part in parts])
        rows = self._rows(grid_of(self.run, [dims[a] for a in axes]), shapes, slots.device)
        return wrap(self.run, slots.index_select(0, rows), dims, axes)


class Alike:
    """The examples, grouped so that each group agrees in these `sizes`. Not for a traced pass."""

    def __init__(self, run: Pass, sizes: Sequence[Size]) -> None:
        groups = defaultdict(list)
        for example, key in enumerate(zip(*[size.partition.tolist() for size in sizes])):
            groups[key].append(example)
        self.run, self.groups = run, list(groups.values())

    @staticmethod
    def if_large(x: BatchedNested, sizes: Sequence[Size], elements: int = 0) -> Alike | None:
        """The groups, if a call for each is cheap beside the `elements` (by default, x's)."""
        run, each = x.run, thresholds_for(x.device).fft_elements_per_length
        if run.traced or ((elements := elements or x.packed.numel()) < each and run.count > 1):
            return None
        alike = Alike(run, sizes)
        if run.count > 1 and elements < each * len(alike.groups):
            return None
        note_calls(len(alike.groups))
        return alike

    def values(self, size: Any) -> list[Any]:
        """For each group, a size that follows from the grouped ones. Anything else is repeated."""
        if type(size) is not Size:
            return [size] * len(self.groups)
        values = size.partition.tolist()
        return [values[group[0]] for group in self.groups]

    def stack(self, x: Tensor) -> list[Tensor]:
        """For each group, (examples, *dims). Shared stays shared."""
        if type(x) is not BatchedNested:
            return [x] * len(self.groups)
        parts = [x.packed]
        if len(self.groups) > 1:
            pieces = x.packed.split_with_sizes(x.grid.rows.partition.tolist())
            parts = [_joined([pieces[i] for i in group]) for group in self.groups]
        if not x.axes:
            return parts
        fixed, stored = (
            x.packed.shape[1:],
            [*x.axes, *(d for d in range(x.ndim) if d not in x.axes)],
        )
        order = [0, *(1 + stored.index(d) for d in range(x.ndim))]
        shapes = zip(map(len, self.groups), *[self.values(x.dims[a]) for a in x.axes])
        return [part.view(*shape, *fixed).permute(order) for part, shape in zip(parts, shapes)]

    def cut(self, parts: Sequence[Tensor], last: Sequence[Any]) -> BatchedNested:
        """One (examples, *dims) for each group, as a tensor whose last dims have these sizes."""
        dims = [*parts[0].shape[1 : parts[0].ndim - len(last)], *last]
        axes = tuple(d for d, size in enumerate(dims) if type(size) is Size)
        order = [0, *(1 + d for d in axes), *(1 + d for d in range(len(dims)) if d not in axes)]
        blocks = [part.permute(order).flatten(0, len(axes)) for part in parts]
        if len(blocks) == 1:
            return wrap(self.run, blocks[0], dims, axes)
        pieces: list[Any] = [None] * self.run.count
        for group, block in zip(self.groups, blocks):
            count = len(group)
            split = block.split_with_sizes([len(block) // count] * count) if count > 1 else [block]
            for example, piece in zip(group, split):
                pieces[example] = piece
        return wrap(self.run, torch.cat(pieces), dims, axes)

    def join(self, parts: Sequence[Tensor], ragged: Sequence[int]) -> BatchedNested:
        """`cut`, for results whose dims `ragged` have sizes that are not known beforehand."""
        dims: list[Any] = list(parts[0].shape[1:])
        for d in ragged:
            lengths = [0] * self.run.count
            for group, part in zip(self.groups, parts):
                length = part.shape[1 + d]
                for example in group:
                    lengths[example] = length
            dims[d] = make_size(self.run, torch.tensor(lengths, device=self.run.host))
        return self.cut(parts, dims)


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
