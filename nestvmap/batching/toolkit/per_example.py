"""One call for each example, for when examples are so large that indexing them costs more."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.grid import grid_of
from nestvmap.batching.layout import Frame
from nestvmap.batching.number import Number
from nestvmap.batching.size import Size, read_size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, to_batch
from nestvmap.batching.toolkit.creation import reserve
from nestvmap.batching.toolkit.gradients import may_be_differentiated
from nestvmap.kernels.thresholds import note_calls, thresholds_for


def is_large(dims: Sequence[Any], device: torch.device, repeats: float = 1) -> bool:
    """Whether a call for each example beats gathering a tensor of this shape `repeats` times."""
    run = current()
    if run.traced:
        return False
    ragged = [n for n in dims if type(n) is Size]
    width = math.prod(n for n in dims if type(n) is not Size)
    mean = grid_of(run, ragged).total / run.count if ragged else 1
    limits = thresholds_for(device)
    return mean * repeats * (width + limits.index_cost) > limits.call_cost


def has_large_examples(x: Any) -> bool:
    """Whether the mean example has more elements than a call costs. Cheap enough for any op."""
    if type(x) is not BatchedNested or x.run.traced:
        return False
    return x.packed.numel() > x.run.count * thresholds_for(x.device).call_cost


def has_many_rows(dims: Sequence[Any], device: torch.device) -> bool:
    """Whether moving a tensor of this shape example by example beats an index for each row."""
    ragged = [n for n in dims if type(n) is Size]
    if not ragged or (run := ragged[0].run).traced:
        return False
    limits = thresholds_for(device)
    indices = 2 * len(ragged) ** 2  # each coordinate is worked out through the others
    rows = ragged[0].partition if len(ragged) == 1 else grid_of(run, ragged)
    return rows.total * indices * limits.index_cost > run.count * limits.call_cost


def examples_of(x: Any) -> Sequence[Any]:
    """Any argument as each example sees it."""
    if type(x) is not BatchedNested:
        return x.values.tolist() if isinstance(x, Number) else [x] * current().count
    if len(x.axes) < 2 or may_be_differentiated(x.packed):
        return to_batch(x).unbind()
    return views_of(x.packed, x.dims, x.axes)


def views_of(packed: Tensor, dims: Sequence[Any], axes: Sequence[int]) -> list[Tensor]:
    """The examples in a buffer that autograd does not follow, at one call each."""
    run, (row, *fixed) = current(), packed.stride()
    shapes = [n.partition.tolist() if type(n) is Size else [n] * run.count for n in dims]
    steps = iter(fixed)
    strides = [[] if type(n) is Size else [next(steps)] * run.count for n in dims]
    spans = [row] * run.count
    for a in reversed(axes):
        strides[a], spans = spans, [span * n for span, n in zip(spans, shapes[a])]
    starts = itertools.accumulate(spans, initial=packed.storage_offset())
    return list(map(packed.as_strided, zip(*shapes), zip(*strides), starts))


def batch_of(results: Sequence[Tensor], ragged: Sequence[int]) -> BatchedNested:
    """One tensor for each example, packed as a batch in which the dims `ragged` are ragged."""
    run, dims = current(), list[Any](results[0].shape)
    for d in ragged:
        dims[d] = read_size(run, torch.tensor([t.shape[d] for t in results], device=run.host))
    return _joined(iter(results), Frame(run, dims))


def _joined(results: Iterator[Tensor], frame: Frame) -> BatchedNested:
    """Pack the results. If their rows are innermost, as in planes of pixels, they stay so."""
    first, axes = next(results), frame.axes
    results = itertools.chain([first], results)
    if not axes:
        return frame.wrap(first[None] if frame.run.count == 1 else torch.stack(list(results)))
    fixed = [d for d in range(first.ndim) if d not in axes]
    wide = [first.stride(d) for d in fixed if first.shape[d] > 1]
    place = len(fixed) if wide and min(wide) > first.stride(axes[-1]) else 0
    # A copy into a slice would have a gradient as large as the batch.
    if frame.run.count == 1 or may_be_differentiated(first):
        order = [*fixed[:place], *axes, *fixed[place:]]
        pieces = [t.permute(order).flatten(place, place + len(axes) - 1) for t in results]
        whole = torch.cat(pieces, place) if len(pieces) > 1 else pieces[0]
        return frame.wrap(whole.movedim(place, 0))
    shape = [first.shape[d] for d in fixed]
    shape.insert(place, frame.grid.total)
    packed = first.new_empty(shape).movedim(place, 0)
    for part, result in zip(views_of(packed, frame.dims, axes), results):
        part.copy_(result)
    return frame.wrap(packed)


def moved(
    op: Callable[..., Tensor],
    operands: Sequence[Any],
    dims: Sequence[Any],
    axes: Sequence[int] = (),
) -> BatchedNested:
    """`op` on each example, for a result of known shape. Its ragged dims keep the order `axes`."""
    frame = Frame(current(), dims, [a for a in axes if type(dims[a]) is Size])
    reserve(frame, max(x.dtype.itemsize for x in operands if isinstance(x, Tensor)))
    note_calls(frame.run.count)
    return _joined(map(op, *map(examples_of, operands)), frame)


def separately(op: Callable[..., Any], operands: Sequence[Any], ragged: Sequence[int]) -> Any:
    """`op` on each example. These dims are ragged in every tensor that it returns."""
    results = [op(*row) for row in zip(*map(examples_of, operands))]
    note_calls(len(results))
    if isinstance(results[0], Tensor):
        return batch_of(results, ragged)
    return tuple(batch_of(column, ragged) for column in zip(*results))
