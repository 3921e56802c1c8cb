"""Cropping, pasting, padding and reducing large examples with several ragged dims, such as images.

The general rules compute an index for every element that they move. Here each example gets a call
on a strided view instead. Whatever these shortcuts do not cover goes to the general rule.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.registry import RULES, Op, resolve
from nestvmap.batching.rules.index import indexing
from nestvmap.batching.rules.reduce import reductions  # noqa: F401  (the general rules)
from nestvmap.batching.rules.shape import padding  # noqa: F401  (the general rules)
from nestvmap.batching.size import Size
from nestvmap.batching.tensor import BatchedNested, is_batched
from nestvmap.batching.toolkit.dims import ragged_dims_in, reduced_dims
from nestvmap.batching.toolkit.per_example import batch_of, call_cost, examples_of, separately


def shortcut(names: str) -> Callable[[Op], Op]:
    """Try `function(op, ...)` on large examples before the op's rule; it may return None."""

    def before(function: Op, op: Op, general: Op) -> Op:
        def apply(*args: Any, **kwargs: Any) -> Any:
            x = args[0] if args else None
            large = type(x) is BatchedNested and _may_be_large(x)
            out = function(op, *args, **kwargs) if large else None
            return general(*args, **kwargs) if out is None else out

        return apply

    def register(function: Op) -> Op:
        for op in resolve(names):
            RULES[op] = dataclasses.replace(
                RULES[op], function=before(function, op, RULES[op].function)
            )
        return function

    return register


def _may_be_large(x: BatchedNested) -> bool:
    """A quick test, as every call of these common ops takes it."""
    return not x.run.traced and x.packed.numel() > x.run.count * call_cost(x.device)


def _bounds(item: Any) -> Sequence[Any]:
    return (item.start, item.stop, item.step) if type(item) is slice else (item,)


def _selection(x: BatchedNested, index: Any) -> tuple[list[Any], list[int]] | None:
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
            varies.append(bool(item.axes) or item.dtype in indexing.MASKS)
        elif isinstance(item, Tensor) or item is None:
            varies.append(False)
        elif not all(type(k) in (int, Size, type(None)) for k in _bounds(item)):
            return None
        elif type(item) is slice:
            varies.append(ragged or any(map(is_batched, _bounds(item))))
        whole = type(item) is slice and all(k is None for k in _bounds(item))
        moves = moves or (ragged and not whole) or any(map(is_batched, _bounds(item)))
    if not moves or sum(varies) < 2:
        return None
    columns = [
        list(map(slice, *map(examples_of, _bounds(i)))) if type(i) is slice else examples_of(i)
        for i in items
    ]
    return list(zip(*columns)), [d for d, ragged in enumerate(varies) if ragged]


def _read(x: Tensor, key: tuple[Any, ...]) -> Tensor:
    first = key[0]
    if isinstance(first, Tensor) and first.dtype == torch.bool and first.shape == x.shape[:1]:
        return x[(slice(None), *key[1:])].index_select(0, first.nonzero()[:, 0].to(x.device))
    return x[key]


@shortcut("Tensor.__getitem__")
def getitem(op: Op, x: BatchedNested, index: Any) -> Tensor | None:
    if (found := _selection(x, index)) is None:
        return None
    return batch_of(list(map(_read, examples_of(x), found[0])), found[1])


@shortcut("Tensor.__setitem__")
def setitem(op: Op, x: BatchedNested, index: Any, value: Any) -> Tensor | None:
    if (found := _selection(x, index)) is None:
        return None
    if torch.is_grad_enabled() and (x.requires_grad or getattr(value, "requires_grad", False)):
        copies = [example.clone() for example in examples_of(x)]
        for copy, key, part in zip(copies, found[0], examples_of(value)):
            copy[key] = part
        return batch_of(copies, ragged_dims_in(x.dims))
    out = batch_of(examples_of(x), ragged_dims_in(x.dims))
    for example, key, part in zip(examples_of(out), found[0], examples_of(value)):
        example[key] = part
    return out


@shortcut("F.pad")
def pad(op: Op, input: BatchedNested, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    dims = list(input.dims)
    for d, before, after in zip(reversed(range(input.ndim)), pad[::2], pad[1::2]):
        if any(type(k) not in (int, Size) for k in (before, after)):
            return None
        dims[d] = dims[d] + before + after
    if len(input.axes) < 2 or is_batched(value):
        return None
    return separately(
        lambda x, *amounts: op(x, amounts, mode, value), [input, *pad], ragged_dims_in(dims)
    )


def _reduce_flags(name: str, x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """Torch's kernels for bytes are vectorised, and those for bools are not."""
    flags = x.view(torch.uint8)
    if name == "sum":
        return flags.sum(dims, keepdim, dtype=torch.int32).long()
    return (flags.amax if name == "any" else flags.amin)(dims, keepdim).bool()


@shortcut("sum mean any all amax amin")
def reduce(
    op: Op, input: BatchedNested, dim: Any = None, keepdim: bool = False, **more: Any
) -> Any:
    dims, name = reduced_dims(input, dim), op.__name__
    empty = isinstance(dim, (tuple, list)) and not dim
    if more or empty or len(input.axes) < 2 or not any(a in dims for a in input.axes):
        return None

    def call(x: Tensor) -> Tensor:
        if x.dtype == torch.bool and name in ("sum", "any", "all") and 0 < x.numel() < 2**31:
            return _reduce_flags(name, x, dims, keepdim)
        return op(x, dims, keepdim)

    left = [1 if d in dims else n for d, n in enumerate(input.dims) if keepdim or d not in dims]
    return separately(call, [input], ragged_dims_in(left))
