"""`x[index]` and `x[index] = value` on large examples with several ragged dims, such as images.

The general rules compute an index for every element that they move. Here each example gets a call
on a strided view instead. Both functions return None for an index that they leave to those rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.memory.ownership import Patch, patched, unrecorded
from nestvmap.batching.size import Size
from nestvmap.batching.tensor import BatchedNested, is_batched
from nestvmap.batching.toolkit.dims import ragged_dims_in
from nestvmap.batching.toolkit.dtypes import MASKS
from nestvmap.batching.toolkit.per_example import batch_of, examples_of, views_of
from nestvmap.kernels.thresholds import note_calls
from nestvmap.kernels.transfer import upload


def _numbers_in(item: Any) -> Sequence[Any]:
    return (item.start, item.stop, item.step) if type(item) is slice else (item,)


def _index_per_example(x: BatchedNested, index: Any) -> tuple[list[Any], list[int]] | None:
    """Each example's index and the result's ragged dims, for slices and at most one vector."""
    items = list(index) if type(index) is tuple else [index]
    vectors = [item for item in items if isinstance(item, Tensor)]
    if vectors and (len(vectors) > 1 or vectors[0].ndim != 1 or any(type(i) is int for i in items)):
        return None
    skipped = x.ndim - sum(item is not None and item is not ... for item in items)
    gaps = [k for k, item in enumerate(items) if item is ...] or [len(items)]
    if skipped < 0 or len(gaps) > 1:
        return None
    items[gaps[0] : gaps[0] + 1] = [slice(None)] * skipped
    sizes, varies, moves = iter(x.dims), [], False
    for item in items:
        ragged = item is not None and type(next(sizes)) is Size
        if type(item) is BatchedNested:
            varies.append(bool(item.axes) or item.dtype in MASKS)
        elif isinstance(item, Tensor) or item is None:
            varies.append(False)
        elif not all(type(k) in (int, Size, type(None)) for k in _numbers_in(item)):
            return None
        elif type(item) is slice:
            varies.append(ragged or any(map(is_batched, _numbers_in(item))))
        whole = type(item) is slice and all(k is None for k in _numbers_in(item))
        moves = moves or (ragged and not whole) or any(map(is_batched, _numbers_in(item)))
    if not moves or sum(varies) < 2:
        return None
    columns = [
        list(map(slice, *map(examples_of, _numbers_in(i)))) if type(i) is slice else examples_of(i)
        for i in items
    ]
    return list(zip(*columns)), [d for d, ragged in enumerate(varies) if ragged]


def _read_one(x: Tensor, key: tuple[Any, ...]) -> Tensor:
    first = key[0]
    if isinstance(first, Tensor) and first.dtype == torch.bool and first.shape == x.shape[:1]:
        return x[(slice(None), *key[1:])].index_select(0, upload(first.nonzero()[:, 0], x.device))
    return x[key]


def read_separately(x: BatchedNested, index: Any) -> Tensor | None:
    if (found := _index_per_example(x, index)) is None:
        return None
    note_calls(x.run.count)
    return batch_of(list(map(_read_one, examples_of(x), found[0])), found[1])


def write_separately(x: BatchedNested, index: Any, value: Any) -> BatchedNested | Patch | None:
    if (found := _index_per_example(x, index)) is None:
        return None
    note_calls(x.run.count)
    keys, values, dims, axes = found[0], examples_of(value), x.dims, x.axes

    def write(examples: Sequence[Tensor]) -> Sequence[Tensor]:
        for example, key, part in zip(examples, keys, values):
            example[key] = part
        return examples

    if unrecorded(x, [value]):
        return patched(x, Patch(lambda buffer: write(views_of(buffer, dims, axes))))
    return batch_of(write([example.clone() for example in examples_of(x)]), ragged_dims_in(dims))
