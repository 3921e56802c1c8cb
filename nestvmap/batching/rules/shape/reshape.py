"""Reshapes. Rows move only when a ragged dim is merged or split."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.arithmetic import product
from nestvmap.batching.layout import agree, as_size, batched, reorder, to_fixed, to_ragged
from nestvmap.batching.plan import Plan, itself, planned
from nestvmap.batching.registry import Alias, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, constant_size, require_same
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap
from nestvmap.batching.toolkit.dims import as_sequence, shape_of
from nestvmap.batching.toolkit.per_example import has_many_rows, moved


def _infer(old: Sequence[Any], new: list[Any]) -> list[Any]:
    """`new` with its -1 filled in. The caller checks `_divisors(new)`."""
    new, free, fixed, ragged = list(new), None, 1, []
    for i, d in enumerate(new):
        if type(d) is Size:
            ragged.append(d)
        elif d >= 0:
            fixed *= d
        elif d == -1 and free is None:
            free = i
        else:
            raise Decline("the shape is invalid")
    for d in ragged:
        if not any(d is n for n in old):
            d.require_at_least(0, "the shape is invalid")
    if free is None:
        return new
    have, left = 1, []
    for d in old:  # cancel what both have, so that a fixed size is inferred as fixed
        if type(d) is not Size:
            have *= d
        elif match := [i for i, n in enumerate(ragged) if n is d]:
            del ragged[match[0]]
        else:
            left.append(d)
    if ragged or len(left) > 1 or (left and not have == fixed > 0):
        _require_rows(ragged)
        new[free] = _quotient(product([*left, have]), product([*ragged, fixed]))
    else:
        new[free] = left[0] if left else have // fixed
    return new


def _divisors(new: Sequence[Any]) -> list[Size]:
    """The ragged sizes beside a -1, which is ambiguous if one of them is 0."""
    free = any(type(d) is not Size and d == -1 for d in new)
    return [d for d in new if type(d) is Size and free]


def _require_rows(sizes: Sequence[Size]) -> None:
    for n in sizes:
        n.require_at_least(1, "the shape is ambiguous")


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


@planned
def reshaped(x: BatchedNested, new: Sequence[Any]) -> Any:
    given = [d if type(d) is int else as_size(d) for d in new]
    new, divisors = _infer(x.dims, given), _divisors(given)
    before, after = _runs(x.dims), _runs(new)
    if before[::2] == after[::2] and all(map(operator.is_, before[1::2], after[1::2])):
        return _refit.decide(x, new, *divisors)
    _require_rows(divisors)
    require_same(product(x.dims), product(new), "the number of elements changes")
    if len(after) == 1:  # every example has the same number of elements
        x = reshaped(x, [constant_size(x.run, after[0])])
        return reshaped(to_fixed(x, [0]), new)
    if len(before) == len(after) == 3 and before[0] == after[0] == 1 and not x.run.traced:
        fixed = [d for d in new if type(d) is not Size]  # the buffer is in row-major order
        return wrap(x.run, x.packed.reshape(after[1].partition.total, *fixed), new)

    # What both shapes have in front of and behind their ragged dims stays fixed. The middle
    # becomes rows in row-major order, and rows can be read in any shape.
    head = math.gcd(before[0], after[0]) if len(before) > 1 else after[0]
    tail = math.gcd(before[-1], after[-1]) if len(before) > 1 else after[-1]
    if 0 in (*before[::2], *after[::2]):
        head = tail = 1
    old_middle, new_middle = (_middle(runs, head, tail) for runs in (before, after))
    between = any(type(d) is not Size for d in (*old_middle[:-1], *new_middle[:-1]))
    moves = between or list(x.axes) != sorted(x.axes)
    if moves and (has_many_rows(x.dims, x.device) or has_many_rows(new, x.device)):
        return moved(Tensor.reshape, [x, *new], new)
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


@planned
def _refit(x: BatchedNested, new: Sequence[Any], *divisors: Size) -> Plan:
    """A reshape that keeps the ragged dims and what lies between them."""
    fixed, axes = [], []
    for i, d in enumerate(new):
        if type(d) is Size:
            axes.append(i)
        else:
            fixed.append(d)
    if len(axes) > 1:
        axes = [axes[sorted(x.axes).index(a)] for a in x.axes]
    function: Any = None
    if fixed != [d for d in x.dims if type(d) is not Size]:
        function = _with_rows if x.run.traced or 0 in fixed else torch.reshape
    return Plan(function, (x, (-1, *fixed)), new, tuple(axes), allocates=False, nonempty=divisors)


def _with_rows(packed: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A reshape for which torch could not work out the number of rows."""
    return packed.reshape(packed.shape[0], *shape[1:])


@rule("reshape", alias=Alias.RESHAPE)
@planned
def reshape(input: Tensor, *sizes: Any, shape: Any = None) -> Any:
    sizes = tuple(as_sequence(sizes, shape))
    if type(input) is not BatchedNested and not any(map(is_batched, sizes)):
        return input.reshape(sizes)
    return reshaped.decide(batched(input), sizes)


def _reinterprets(*args: Any, **kwargs: Any) -> Alias:
    typed = torch.dtype in map(type, (*args, *kwargs.values()))
    return Alias.MAYBE if typed else Alias.VIEW


@rule("Tensor.view", alias=_reinterprets, keeps_order=True)
@planned
def view(input: BatchedNested, *sizes: Any, size: Any = None, dtype: Any = None) -> Any:
    if dtype is None and not (sizes and isinstance(sizes[0], torch.dtype)):
        return reshape.decide(input, *sizes, shape=size)
    dtype = dtype or sizes[0]
    if dtype.itemsize != input.dtype.itemsize and (not input.ndim or input.ndim - 1 in input.axes):
        raise Decline("the element size changes along a ragged dim")
    return input.like(input.packed.contiguous().view(dtype))


@rule("reshape_as", alias=Alias.RESHAPE)
@rule("view_as", alias=Alias.VIEW, keeps_order=True)
@planned
def reshape_as(input: Tensor, other: Tensor) -> Any:
    return reshape.decide(input, shape_of(other))


@rule("flatten ravel", alias=Alias.RESHAPE)
@planned
def flatten(input: BatchedNested, start_dim: int = 0, end_dim: int = -1) -> Any:
    start, end, dims = input.wrap_dim(start_dim), input.wrap_dim(end_dim) + 1, input.dims
    if start >= end:
        raise Decline("start_dim comes after end_dim")
    return reshaped.decide(input, (*dims[:start], product(dims[start:end]), *dims[end:]))


@rule("unflatten", alias=Alias.VIEW, keeps_order=True)
@planned
def unflatten(input: Tensor, dim: int, sizes: Sequence[Any]) -> Any:
    x = batched(input)
    dim = x.wrap_dim(dim)
    given = [as_size(d) for d in sizes]
    parts = _infer([x.dims[dim]], given)
    _require_rows(_divisors(given))
    require_same(product(parts), x.dims[dim])
    if not parts:
        raise Decline("there are no sizes")
    return reshaped.decide(x, (*x.dims[:dim], *parts, *x.dims[dim + 1 :]))


def _contiguous_alias(input: BatchedNested, memory_format: Any = torch.contiguous_format) -> Alias:
    done = input.row_major and memory_format == torch.contiguous_format
    return Alias.SELF if done else Alias.MAYBE


@rule("contiguous", alias=_contiguous_alias)
@planned
def contiguous(input: BatchedNested, memory_format: Any = torch.contiguous_format) -> Any:
    x = input
    transposed = len(x.axes) > 1 and list(x.axes) != sorted(x.axes)
    if transposed and not x.row_major and has_many_rows(x.dims, x.device):
        return moved(lambda t: t, [x], x.dims)  # now, or a later op would do it with an index
    return itself(x)  # the packed layout is not the loop's anyway
