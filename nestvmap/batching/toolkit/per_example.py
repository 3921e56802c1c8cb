"""One call for each example, for when examples are so large that indexing them costs more."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.grid import grid_of
from nestvmap.batching.number import Number
from nestvmap.batching.size import Size, make_size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, to_batch, wrap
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


def examples_of(x: Any) -> Sequence[Any]:
    """Any argument as each example sees it."""
    if type(x) is BatchedNested:
        return to_batch(x).unbind()
    return x.values.tolist() if isinstance(x, Number) else [x] * current().count


def batch_of(results: Sequence[Tensor], ragged: Sequence[int]) -> BatchedNested:
    """One tensor for each example, packed as a batch in which the dims `ragged` are ragged."""
    run, dims = current(), list[Any](results[0].shape)
    if not ragged:
        return wrap(run, torch.stack(list(results)), dims)
    for d in ragged:
        dims[d] = make_size(run, torch.tensor([t.shape[d] for t in results], device=run.host))
    order = [*ragged, *(d for d in range(len(dims)) if d not in ragged)]
    pieces = [t.permute(order) for t in results]
    if torch.is_grad_enabled():  # a copy into a slice would have a gradient as large as the batch
        return wrap(run, torch.cat([t.flatten(0, len(ragged) - 1) for t in pieces]), dims)
    rows = [t.shape[: len(ragged)].numel() for t in pieces]
    packed = pieces[0].new_empty(sum(rows), *pieces[0].shape[len(ragged) :])
    for part, piece in zip(packed.split_with_sizes(rows), pieces):
        part.view(piece.shape).copy_(piece)
    return wrap(run, packed, dims)


def separately(op: Callable[..., Any], operands: Sequence[Any], ragged: Sequence[int]) -> Any:
    """`op` on each example. These dims are ragged in every tensor that it returns."""
    results = [op(*row) for row in zip(*map(examples_of, operands))]
    note_calls(len(results))
    if isinstance(results[0], Tensor):
        return batch_of(results, ragged)
    return tuple(batch_of(column, ragged) for column in zip(*results))
