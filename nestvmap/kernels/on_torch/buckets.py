"""Examples of similar size as small padded batches, and large examples as views."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from nestvmap.kernels.reference import as_column
from nestvmap.kernels.thresholds import CPU, note_calls, thresholds_for
from nestvmap.kernels.transfer import host_lengths, upload

_WIDE_COPY = 1 << 15  # elements; a smaller copy does not repay the checks in `copy_rows`


def calls_pay(offsets: Tensor, work: int, per_call: int) -> bool:
    """Whether a call for each segment beats indexing, given the work that repays one call.

    It also does for a handful of small segments, whose calls are too few to note.
    """
    if not offsets.is_cpu:
        return False
    count = offsets.shape[0] - 1
    if work < per_call * count:
        return count <= CPU.few_calls
    note_calls(count)
    return True


def lengths_in(offsets: Tensor) -> list[int]:
    return [stop - start for start, stop in pairwise(offsets.tolist())]


def segments(values: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
    return values.split_with_sizes(lengths_in(offsets))


def select_rows(values: Tensor, owner: Tensor) -> Tensor:
    """`values[owner]`. A single column is much faster as a vector."""
    if values.ndim > 1 and values.numel() == values.shape[0]:
        return values.reshape(-1).index_select(0, owner).view(-1, *values.shape[1:])
    return values.index_select(0, owner)


def copy_rows(out: Tensor, index: Tensor, source: Tensor) -> None:
    """`out[index] = source`. torch copies element by element, so make the elements wide."""
    large = source.numel() >= _WIDE_COPY and source.ndim > 1
    if large and out.is_cpu and out.is_contiguous() and source.is_contiguous():
        size, width = out.element_size(), source.numel() // source.shape[0]
        if all(
            n % 16 == 0 for n in (width * size, source.storage_offset() * size, source.data_ptr())
        ):
            out, source = (x.view(-1, width).view(torch.complex128) for x in (out, source))
    out.index_copy_(0, index, source)


class Placement:
    """Where a dense batch of `shape` lies among packed rows: a run of them, or scattered."""

    def __init__(
        self, shape: tuple[int, ...], rows: int | Tensor, padding: Tensor | None = None
    ) -> None:
        self.shape, self.rows, self.padding = shape, rows, padding
        if padding is not None and padding.is_cpu:
            self._unused = padding.flatten().nonzero()[:, 0]

    def take(self, values: Tensor) -> Tensor:
        """(T, *F) -> (*shape, *F), padded with zeros. It may be a view."""
        if isinstance(self.rows, int):
            taken = values.narrow(0, self.rows, math.prod(self.shape))
        elif self.padding is None:
            taken = select_rows(values, self.rows)
        else:
            taken = self._fill(select_rows(values, self._fill(self.rows, 0)), 0)
        return taken.view(*self.shape, *taken.shape[1:])

    def put(self, out: Tensor, dense: Tensor) -> None:
        """The inverse of `take`. Padding goes to the last row of `out`, which must be spare."""
        if isinstance(self.rows, int):
            self.take(out).copy_(dense)
            return
        if self.padding is not None:
            self._fill(self.rows, out.shape[0] - 1)
        copy_rows(out, self.rows, dense.flatten(0, len(self.shape) - 1).to(out.dtype))

    def own_rows(self) -> Tensor:
        """Off the CPU, the row of each place. Padding gets its example's first row."""
        assert isinstance(self.rows, Tensor) and self.padding is not None
        rows = self.rows.view(self.shape)
        return torch.where(self.padding, as_column(rows.flatten(1)[:, 0], rows.ndim), rows)

    def _fill(self, rows: Tensor, value: int) -> Tensor:
        """Write to the rows of padding. A list of them is faster, but a device cannot make one."""
        assert self.padding is not None
        if rows.is_cpu:
            return rows.index_fill_(0, self._unused, value)
        return rows.masked_fill_(as_column(self.padding.flatten(), rows.ndim), value)


class Bucket:
    """Some examples, with the largest of their sizes along each ragged dim."""

    def __init__(
        self, members: Tensor, offsets: tuple[Tensor, ...], lengths: Tensor, sizes: list[int]
    ) -> None:
        self.members, self._offsets, self._lengths, self._sizes = members, offsets, lengths, sizes

    def rows(self, dim: int = 0) -> Placement:
        """(examples, size) of the rows along one ragged dim."""
        return self.window(self._offsets[dim], (dim,))

    def pairs(self, pair_offsets: Tensor, transposed: bool = False) -> Placement:
        """(examples, n, m) of a pair buffer, or (examples, m, n) of a transposed one."""
        return self.window(pair_offsets, (1, 0) if transposed else (0, 1))

    def window(self, offsets: Tensor, dims: tuple[int, ...]) -> Placement:
        """A buffer whose rows are over one or two of the ragged dims."""
        shape = (self.members.shape[0], *(self._sizes[dim] for dim in dims))
        starts = offsets.index_select(0, self.members)
        if shape[0] == 1 and starts.is_cpu:
            return Placement(shape, int(starts))
        steps = torch.arange(shape[-1], device=offsets.device)
        width = self._lengths[dims[-1], :, None]
        if len(dims) == 2:
            lines = torch.arange(shape[1], device=offsets.device)
            starts = starts[:, None] + lines * width
            width = (width * (lines < self._lengths[dims[0], :, None]))[..., None]
        padding = steps >= width
        rows = (starts[..., None] + steps).flatten()
        return Placement(shape, rows, None if padding.is_cpu and not padding.any() else padding)


def buckets(footprint: Callable[..., int], *offsets: Tensor) -> Iterator[Bucket]:
    """Divide the examples that have rows along each of the ragged dims `offsets`.

    `footprint(*sizes)` is the number of elements that one example of these sizes occupies.
    """
    lengths, device = torch.stack([host_lengths(each) for each in offsets]), offsets[0].device
    members = lengths.amin(0).nonzero()[:, 0]
    if members.shape[0] == 0:
        return
    lengths = lengths.index_select(1, members)
    sizes, limits = lengths.amax(1).tolist(), thresholds_for(device)
    if members.shape[0] * footprint(*sizes) <= limits.one_bucket_elements:
        yield Bucket(upload(members, device), offsets, upload(lengths, device), sizes)
        return
    if device.type == "cpu":
        # Sizes within a factor of sqrt(2) go together; within 2 where two sizes vary independently.
        rungs = (lengths.float().log2() * (2 if lengths[0].equal(lengths[-1]) else 1)).ceil().long()
    else:
        # Launches cost more than padding: a factor of 2, and one bucket for all the small ones.
        small = 1
        while len(members) * footprint(*[2 * small] * len(sizes)) <= limits.one_bucket_elements:
            small *= 2
        rungs = lengths.clamp(min=small).float().log2().ceil().long()
    classes, order = functools.reduce(lambda a, b: a * 128 + b, rungs).sort()
    members, lengths, start = members[order], lengths[:, order], 0
    made, there = 0, (upload(members, device), upload(lengths, device))
    for count in classes.unique_consecutive(return_counts=True)[1].tolist():
        stop = start + count
        sizes = lengths[:, start:stop].amax(1).tolist()
        each = footprint(*sizes)
        step = 1 if each >= limits.own_bucket_elements else limits.bucket_elements // each
        for first in range(start, stop, step):
            part = slice(first, min(first + step, stop))
            if step < count:
                sizes = lengths[:, part].amax(1).tolist()
            yield Bucket(there[0][part], offsets, there[1][:, part], sizes)
            made += 1
        start = stop
    note_calls(made)
