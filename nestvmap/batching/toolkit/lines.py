"""Running a dense op along ragged dims.

A line is the elements that one reduction, scan or sort works on: for `x.sum(0)` on (n, 3), the n
rows of one example. `Lines` stores each line as a segment of the packed buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap import kernels
from nestvmap.batching.layout import Lines, axes_without
from nestvmap.batching.size import Size
from nestvmap.batching.state import Pass, current
from nestvmap.batching.tensor import BatchedNested, wrap
from nestvmap.batching.toolkit.dims import ragged_dims_in
from nestvmap.batching.toolkit.dtypes import accumulation_dtype
from nestvmap.batching.toolkit.per_example import separately
from nestvmap.kernels.reference import as_column
from nestvmap.kernels.thresholds import note_calls, thresholds_for
from nestvmap.kernels.transfer import upload
from nestvmap.nested import Partition

_PADDING_PASSES = 16  # what padding and unpadding cost, with their indices
_MOVING_PASSES = 8


def calls_beat(passes: int, *operands: Any) -> bool:
    """Whether a call for each example beats this many more passes over the operands' elements."""
    buffers = [x.packed for x in operands if type(x) is BatchedNested]
    if not buffers or (run := current()).traced:
        return False
    work = passes * sum([packed.numel() for packed in buffers])
    return work > run.count * thresholds_for(buffers[0].device).call_cost


def along_each(
    op: Callable[[Tensor], Any],
    x: BatchedNested,
    reduced: Sequence[int] = (),
    keepdim: bool = False,
) -> Any:
    """`op` on each example, if that is cheaper than moving its rows into lines. Otherwise None.

    That takes large examples with several ragged dims, such as images.
    """
    if len(x.axes) < 2 or not calls_beat(_MOVING_PASSES, x):
        return None
    left = [1 if d in reduced else n for d, n in enumerate(x.dims) if keepdim or d not in reduced]
    return separately(op, [x], ragged_dims_in(left))


def fixed_dims(x: BatchedNested, dims: Sequence[int]) -> tuple[Tensor, list[int]]:
    """The buffer, and where these fixed dims are in it. For no dims, it gains one of size 1."""
    if not dims:
        return x.packed.unsqueeze(-1), [x.packed.ndim]
    return x.packed, [x.physical(d) for d in dims]


def wrap_reduced(
    x: BatchedNested, dims: Sequence[int], keepdim: bool, packed: Tensor
) -> BatchedNested:
    """Wrap the result of reducing these fixed dims of x's buffer, with the same `keepdim`."""
    if keepdim:
        return x.like(packed if dims else packed.squeeze(-1))
    left = [size for d, size in enumerate(x.dims) if d not in dims]
    return wrap(x.run, packed, left, axes_without(x.axes, dims))


def lines_of(x: BatchedNested, dims: Sequence[int]) -> Lines:
    """Lines for an op that ignores the order of elements, so rows move only if they must."""
    return Lines(x, [a for a in x.axes if a in dims] + [d for d in dims if d not in x.axes])


def lengths_of(lines: Lines) -> Tensor:
    """(lines, 1, ...): how many elements each line has."""
    return as_column(lines.partition.on(lines.x.device), lines.packed.ndim)


def repeat_along_lines(lines: Lines, values: Tensor) -> Tensor:
    """One value for each line, repeated for each of its elements."""
    return kernels.segment_broadcast(values, lines.offsets, lines.packed.shape[0])


def element_at(lines: Lines, index: Tensor) -> Tensor:
    """The element at `index` of each line."""
    return lines.packed.gather(0, as_column(lines.offsets[:-1], index.ndim) + index)


def take_along(lines: Lines, index: Tensor, partition: Partition) -> Tensor:
    """The elements at `index`, whose rows `partition` divides among the lines."""
    starts = lines.offsets.index_select(0, partition.owners(lines.x.device))
    if index.ndim == 1:
        return lines.packed.index_select(0, starts + index)
    return lines.packed.gather(0, as_column(starts, index.ndim) + index)


def shared_by_ties(lines: Lines, value: Tensor) -> Tensor:
    """`value`, an element of each line, with its gradient shared by all that equal it, even NaN."""
    packed, value = lines.packed, value.detach()
    rows = repeat_along_lines(lines, value)
    tied = (packed == rows) | (packed.isnan() & rows.isnan())
    # The ties add up to zero once a finite value is taken from each, and to the value otherwise.
    rest = (
        (packed - rows.where(rows.isfinite(), 0))
        .where(tied, 0)
        .to(accumulation_dtype(packed.dtype))
    )
    count = kernels.segment_sum(tied.long(), lines.offsets)
    share = kernels.segment_sum(rest, lines.offsets) / count
    return value.where(value.isfinite(), 0) + share.to(packed.dtype)


def by_length(lines: Lines, chosen: Tensor, keys: Tensor) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Group the `chosen` lines by their length and key. The arguments are on the host.

    Yields each group's lines, their (lines, length) rows, and its key. The caller makes one call
    for each group, which `explain` shows.
    """
    ids, device = chosen.nonzero()[:, 0], lines.x.device
    base = lines.partition.max + 1
    kinds, order = (keys * base + lines.partition.host)[ids].sort()
    kinds, counts = kinds.unique_consecutive(return_counts=True)
    note_calls(len(kinds))
    for kind, group in zip(kinds.tolist(), upload(ids[order], device).split(counts.tolist())):
        key, length = divmod(kind, base)
        yield group, lines.offsets[group, None] + torch.arange(length, device=device), key


def doublings(n: Size) -> int:
    """How many doublings reach the longest example. A graph allows for 2 ** 32 elements."""
    return 32 if n.high is None else int(n.high).bit_length()


def padded_width(partition: Partition, run: Pass) -> int:
    """The width to pad lines to. When traced it is 2 more, so a graph knows it is not 0 or 1."""
    return partition.max + 2 if run.traced else max(partition.max, 1)


def on_padded(
    lines: Lines, fill: Any, f: Callable[[Tensor], Sequence[Tensor]], reduces: bool = False
) -> list[Tensor]:
    """Apply a dense op to (lines, length, ...) blocks whose lines are continued with `fill`.

    Lines of like length share a block, so memory stays within twice the real elements. `f` keeps
    dim 1, or drops it if it `reduces`, and the results are packed like the lines or one per line.
    """
    packed, partition, device = lines.packed, lines.partition, lines.x.device
    if not lines.x.run.traced and _are_large(lines):
        note_calls(partition.count)
        each = zip(*(f(part[None]) for part in packed.split(partition.tolist())))
        return [torch.cat(parts) if reduces else torch.cat(parts, 1)[0] for parts in each]
    if lines.x.run.traced or _padding_is_cheap(partition.count * partition.max, packed):
        outs = f(
            kernels.to_padded(packed, lines.offsets, padded_width(partition, lines.x.run), fill)
        )
        total = packed.shape[0]
        return [o if reduces else kernels.from_padded(o, lines.offsets, total) for o in outs]
    # Give each line a slot of the next power of two rows, and lay equal slots side by side.
    powers = torch.frexp((partition.host - 1).clamp_min(0).float()).exponent.long()
    order = powers.argsort(stable=True)
    widths, place = 2 ** powers[order], order.argsort()
    starts = upload((widths.cumsum(0) - widths)[place], device)
    rows = starts.index_select(0, partition.owners(device)) + partition.positions(device)
    blocks = [(count, 2**p) for p, count in enumerate(powers.bincount().tolist()) if count]
    note_calls(len(blocks))
    spans = [count * width for count, width in blocks]
    slots = packed.new_full((sum(spans), *packed.shape[1:]), fill).index_copy(0, rows, packed)
    results = zip(*(f(part.unflatten(0, b)) for part, b in zip(slots.split(spans), blocks)))
    if reduces:
        place = upload(place, device)
        return [torch.cat(parts).index_select(0, place) for parts in results]
    return [torch.cat([p.flatten(0, 1) for p in parts]).index_select(0, rows) for parts in results]


def _are_large(lines: Lines) -> bool:
    """Whether a call for each line costs less than padding them. None may be empty."""
    packed, partition = lines.packed, lines.partition
    limit = thresholds_for(packed.device).call_cost // _PADDING_PASSES
    return packed.numel() > limit * partition.count and partition.min > 0


def _padding_is_cheap(padded_rows: int, packed: Tensor) -> bool:
    waste = padded_rows - packed.shape[0]
    limit = thresholds_for(packed.device).padding_elements
    return waste <= packed.shape[0] or waste * packed.shape[1:].numel() <= limit
