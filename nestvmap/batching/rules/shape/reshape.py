"""Reshapes. Rows move only when a ragged dim is merged or split."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.arithmetic import product
from nestvmap.batching.layout import agree, as_size, batched, reorder, to_fixed, to_ragged
from nestvmap.batching.registry import Alias, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, constant_size, require_same
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap
from nestvmap.batching.toolkit.dims import as_sequence


def _infer(old: Sequence[Any], new: list[Any]) -> list[Any]:
    """`new` with its -1 filled in."""
    free = [i for i, d in enumerate(new) if type(d) is not Size and d == -1]
    known = [d for i, d in enumerate(new) if i not in free]
    if len(free) > 1 or any(type(d) is not Size and d < 0 for d in known):
        raise Decline("the shape is invalid")
    for d in known:
        if type(d) is Size:
            d.require_at_least(1 if free else 0, "the shape is invalid or ambiguous")
    if free:
        have, need = list(old), []
        for d in known:  # cancel what both have, so that a fixed size is inferred as fixed
            match = [i for i, h in enumerate(have) if h is d] if type(d) is Size else []
            if match:
                del have[match[0]]
            else:
                need.append(d)
        new[free[0]] = _quotient(product(have), product(need))
    return new


def _quotient(a: Any, b: Any) -> Any:
    """`a // b`, as a fixed size if both are ragged and it is known to be the same throughout."""
    if type(b) is not Size:
        return a // b
    if type(a) is Size and b.run.traced:
        term, factor = next(iter(b.terms.items()))
        k = a.terms.get(term, 0) // factor if factor else 0
        if a.terms == {term: k * factor for term, factor in b.terms.items()}:
            return k
    size = a // b
    return size if size.constant is None else size.constant


def _runs(dims: Sequence[Any]) -> list[Any]:
    """A shape as its ragged sizes, with the product of the fixed sizes around and between them."""
    runs: list[Any] = [1]
    for d in dims:
        if type(d) is Size:
            runs += [d, 1]
        else:
            runs[-1] *= d
    return runs


def reshaped(x: BatchedNested, new: Sequence[Any]) -> BatchedNested:
    new = _infer(x.dims, [as_size(d) for d in new])
    before, after = _runs(x.dims), _runs(new)
    if len(before) == len(after) and all(
        a is b if type(a) is Size else a == b for a, b in zip(before, after)
    ):
        return _refit(x, new)
    require_same(product(x.dims), product(new), "the number of elements changes")
    if len(after) == 1:  # every example has the same number of elements
        x = reshaped(x, [constant_size(x.run, after[0])])
        return reshaped(to_fixed(x, [0]), new)

    # What both shapes have in front of and behind their ragged dims stays fixed. The middle
    # becomes rows in row-major order, and rows can be read in any shape.
    head = math.gcd(before[0], after[0]) if len(before) > 1 else after[0]
    tail = math.gcd(before[-1], after[-1]) if len(before) > 1 else after[-1]
    if 0 in (*before[::2], *after[::2]):
        head = tail = 1
    old_middle, new_middle = (_middle(runs, head, tail) for runs in (before, after))
    x = _refit(x, [head, *old_middle, tail])
    for dim in range(1, x.ndim - 1):
        x = to_ragged(x, dim)
    x = reorder(x, range(1, x.ndim - 1))
    ragged = [d if type(d) is Size else constant_size(x.run, d) for d in new_middle]
    x = wrap(x.run, x.packed, [head, *ragged, tail])
    agree(x.packed, x.grid)
    inner = [i for i, d in enumerate(new_middle, 1) if type(d) is not Size]
    return _refit(to_fixed(x, reversed(inner)), new)


def _middle(runs: list[Any], head: int, tail: int) -> list[Any]:
    runs = list(runs)
    runs[0] //= head
    runs[-1] //= tail
    return [d for d in runs if type(d) is Size or d != 1] or [1]


def _refit(x: BatchedNested, new: Sequence[Any]) -> BatchedNested:
    """A reshape that keeps the ragged dims and what lies between them."""
    places = dict(zip(sorted(x.axes), (i for i, d in enumerate(new) if type(d) is Size)))
    packed = x.packed.reshape(x.packed.shape[0], *(d for d in new if type(d) is not Size))
    return wrap(x.run, packed, new, tuple(places[a] for a in x.axes))


@rule("reshape", alias=Alias.RESHAPE)
def reshape(input: Tensor, *sizes: Any, shape: Any = None) -> Tensor:
    sizes = tuple(as_sequence(sizes, shape))
    if not any(map(is_batched, (input, *sizes))):
        return input.reshape(sizes)
    return reshaped(batched(input), sizes)


def _reinterprets(*args: Any, **kwargs: Any) -> Alias:
    typed = any(isinstance(a, torch.dtype) for a in (*args, *kwargs.values()))
    return Alias.MAYBE if typed else Alias.VIEW


@rule("Tensor.view", alias=_reinterprets, keeps_order=True)
def view(input: BatchedNested, *sizes: Any, size: Any = None, dtype: Any = None) -> Tensor:
    if dtype is None and not (sizes and isinstance(sizes[0], torch.dtype)):
        return reshape(input, *sizes, shape=size)
    dtype = dtype or sizes[0]
    if dtype.itemsize != input.dtype.itemsize and (not input.ndim or input.ndim - 1 in input.axes):
        raise Decline("the element size changes along a ragged dim")
    return input.like(input.packed.contiguous().view(dtype))


@rule("reshape_as", alias=Alias.RESHAPE)
@rule("view_as", alias=Alias.VIEW, keeps_order=True)
def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    return reshape(input, other.shape)


@rule("flatten ravel", alias=Alias.RESHAPE)
def flatten(input: BatchedNested, start_dim: int = 0, end_dim: int = -1) -> BatchedNested:
    start, end, dims = input.wrap_dim(start_dim), input.wrap_dim(end_dim) + 1, input.dims
    if start >= end:
        raise Decline("start_dim comes after end_dim")
    return reshaped(input, (*dims[:start], product(dims[start:end]), *dims[end:]))


@rule("unflatten", alias=Alias.VIEW, keeps_order=True)
def unflatten(input: Tensor, dim: int, sizes: Sequence[Any]) -> BatchedNested:
    x = batched(input)
    dim = x.wrap_dim(dim)
    parts = _infer([x.dims[dim]], [as_size(d) for d in sizes])
    require_same(product(parts), x.dims[dim])
    if not parts:
        raise Decline("there are no sizes")
    return reshaped(x, (*x.dims[:dim], *parts, *x.dims[dim + 1 :]))


def _contiguous_alias(input: BatchedNested, memory_format: Any = torch.contiguous_format) -> Alias:
    done = input.row_major and memory_format == torch.contiguous_format
    return Alias.SELF if done else Alias.MAYBE


@rule("contiguous", alias=_contiguous_alias)
def contiguous(input: BatchedNested, memory_format: Any = torch.contiguous_format) -> Tensor:
    return input  # the packed layout is not the loop's anyway
