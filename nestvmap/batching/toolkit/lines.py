"""What the rules that work along dims share: naming dims, and calling dense ops on lines."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap import kernels
from nestvmap._compat import _torch
from nestvmap.batching.layout import Lines
from nestvmap.batching.number import Number
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import BatchedNested, wrap
from nestvmap.nested import Partition

HALF = (torch.float16, torch.bfloat16)
SMALL = 1 << 15  # below this many elements, padding costs less than a second call


def dims_of(x: BatchedNested, dim: Any) -> list[int]:
    """The dims that a reduction's `dim` names, in order. None and () name all."""
    if type(dim) is int:
        return [x.wrap_dim(dim)][: x.ndim]
    if dim is not None and not isinstance(dim, (tuple, list)):
        dim = (dim,)
    if not dim:
        return list(range(x.ndim))
    dims = sorted({x.wrap_dim(d) for d in dim})
    if len(dims) < len(dim):
        raise Decline("a dim is repeated")
    return dims[: x.ndim]


def all_fixed(x: BatchedNested, dims: Sequence[int]) -> bool:
    return not any(a in dims for a in x.axes)


def require_elements(x: BatchedNested, dims: Sequence[int]) -> None:
    """For ops that have no answer for an empty line."""
    for d in dims:
        if d in x.axes:
            x.dims[d].require_at_least(1, "an example is empty")
        elif not x.dims[d]:
            raise Decline("a dim is empty")


def require_shared(*options: Any) -> None:
    """For arguments that go to a plain op as they are."""
    if any(isinstance(o, (Number, BatchedNested)) for o in options):
        raise Decline("an option differs between examples")


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a result of `dtype` is accumulated."""
    return torch.float32 if dtype in HALF else dtype


def cast(x: BatchedNested, dtype: torch.dtype | None) -> BatchedNested:
    return x if dtype is None or dtype == x.dtype else x.like(x.packed.to(dtype))


def fixed_dims(x: BatchedNested, dims: Sequence[int]) -> tuple[Tensor, list[int]]:
    """The buffer, and where these fixed dims are in it. With none, it gains one of size 1."""
    if not dims:
        return x.packed.unsqueeze(-1), [x.packed.ndim]
    return x.packed, [x.physical(d) for d in dims]


def without(x: BatchedNested, dims: Sequence[int], keepdim: bool, packed: Tensor) -> BatchedNested:
    """Wrap the result of reducing these fixed dims of x's buffer, with the same `keepdim`."""
    if keepdim:
        return x.like(packed if dims else packed.squeeze(-1))
    left = [size for d, size in enumerate(x.dims) if d not in dims]
    return wrap(x.run, packed, left, tuple(a - sum(d < a for d in dims) for a in x.axes))


def lines_of(x: BatchedNested, dims: Sequence[int]) -> Lines:
    """Lines for an op that is blind to the order of elements, so rows move only if they must."""
    return Lines(x, [a for a in x.axes if a in dims] + [d for d in dims if d not in x.axes])


def per_row(column: Tensor, like: Tensor) -> Tensor:
    """(rows,) -> (rows, 1, ...), to broadcast against `like`."""
    return column[(..., *(None,) * (like.ndim - 1))]


def lengths_of(lines: Lines) -> Tensor:
    """(lines, 1, ...): how many elements each line has."""
    return per_row(lines.partition.on(lines.x.device), lines.packed)


def to_rows(lines: Lines, values: Tensor) -> Tensor:
    """One value for each line, repeated for each of its elements."""
    return kernels.segment_broadcast(values, lines.offsets, lines.packed.shape[0])


def pick(lines: Lines, index: Tensor) -> Tensor:
    """The element at `index` of each line."""
    return lines.packed.gather(0, per_row(lines.offsets[:-1], index) + index)


def shared_by_ties(lines: Lines, value: Tensor) -> Tensor:
    """`value`, an element of each line, with its gradient shared by all that equal it, even NaN."""
    packed, value = lines.packed, value.detach()
    rows = to_rows(lines, value)
    tied = (packed == rows) | (packed.isnan() & rows.isnan())
    # The ties add up to zero once a finite value is taken from each, and to the value otherwise.
    rest = (packed - rows.where(rows.isfinite(), 0)).where(tied, 0).to(widened(packed.dtype))
    count = kernels.segment_sum(tied.long(), lines.offsets)
    share = kernels.segment_sum(rest, lines.offsets) / count
    return value.where(value.isfinite(), 0) + share.to(packed.dtype)


def by_length(lines: Lines, chosen: Tensor, keys: Tensor) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Group the `chosen` lines by their length and key. The arguments are on the host.

    Yields each group's lines, their (lines, length) rows, and its key.
    """
    ids, device = chosen.nonzero()[:, 0], lines.x.device
    base = lines.partition.max + 1
    kinds, order = (keys * base + lines.partition.host)[ids].sort()
    kinds, counts = kinds.unique_consecutive(return_counts=True)
    for kind, group in zip(kinds.tolist(), ids[order].to(device).split(counts.tolist())):
        key, length = divmod(kind, base)
        yield group, lines.offsets[group, None] + torch.arange(length, device=device), key


def doublings(n: Size) -> int:
    """How many doublings or halvings span any example. A graph allows for 2 ** 32 elements."""
    return 32 if n.high is None else int(n.high).bit_length()


def padded_width(partition: Partition, run: Pass) -> int:
    """Room for the longest line. A graph must know that it is neither 0 nor 1."""
    return partition.max + 2 if run.traced else max(partition.max, 1)


def on_padded(
    lines: Lines, fill: Any, f: Callable[[Tensor], Sequence[Tensor]], reduces: bool = False
) -> list[Tensor]:
    """Apply a dense op to (lines, length, ...) blocks whose lines are continued with `fill`.

    Lines of like length share a block, so memory stays within twice the real elements. `f` keeps
    dim 1, or drops it if it `reduces`, and the results are packed like the lines or one per line.
    """
    packed, partition, device = lines.packed, lines.partition, lines.x.device
    if lines.x.run.traced or _is_even(partition.count * partition.max, packed):
        outs = f(
            kernels.to_padded(packed, lines.offsets, padded_width(partition, lines.x.run), fill)
        )
        total = packed.shape[0]
        return [o if reduces else kernels.from_padded(o, lines.offsets, total) for o in outs]
    # Give each line a slot of the next power of two rows, and lay equal slots side by side.
    powers = torch.frexp((partition.host - 1).clamp_min(0).float()).exponent.long()
    order = powers.argsort(stable=True)
    widths, place = 2 ** powers[order], order.argsort()
    starts = (widths.cumsum(0) - widths)[place].to(device, non_blocking=True)
    rows = starts.index_select(0, partition.owners(device)) + partition.positions(device)
    blocks = [(count, 2**p) for p, count in enumerate(powers.bincount().tolist()) if count]
    spans = [count * width for count, width in blocks]
    slots = packed.new_full((sum(spans), *packed.shape[1:]), fill).index_copy(0, rows, packed)
    results = zip(*(f(part.unflatten(0, b)) for part, b in zip(slots.split(spans), blocks)))
    if reduces:
        place = place.to(device, non_blocking=True)
        return [torch.cat(parts).index_select(0, place) for parts in results]
    return [torch.cat([p.flatten(0, 1) for p in parts]).index_select(0, rows) for parts in results]


def _is_even(padded_rows: int, packed: Tensor) -> bool:
    waste = padded_rows - packed.shape[0]
    return waste <= packed.shape[0] or waste * packed.shape[1:].numel() <= SMALL


def without_gradient(x: Tensor) -> Tensor:
    """The same values, hidden from reverse mode. Unlike `detach`, it keeps a tangent."""
    with torch.no_grad():
        return x.clone() if _torch.forward_mode_active() else x.detach()


def differentiated(x: Tensor) -> bool:
    """Whether a derivative may be taken. `requires_grad` shows no tangent and no outer level."""
    return x.requires_grad or _torch.forward_mode_active() or bool(_torch.open_transforms())
