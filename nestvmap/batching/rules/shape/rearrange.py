"""Ops that reverse, rotate or repeat the elements along a dim, or slide a window over them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap import kernels
from nestvmap.batching.layout import Frame, as_size, batched, expand
from nestvmap.batching.registry import Alias, Op, family, rule
from nestvmap.batching.rules.index.masks import flat_ragged
from nestvmap.batching.rules.shape.joining import cat
from nestvmap.batching.rules.shape.reshape import reshaped
from nestvmap.batching.rules.shape.slicing import sliced
from nestvmap.batching.rules.shape.views import movedim, transpose
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, read_size, same
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap
from nestvmap.batching.toolkit.checks import require_all
from nestvmap.batching.toolkit.creation import reserve
from nestvmap.batching.toolkit.dims import (
    all_fixed,
    any_ragged,
    as_sequence,
    dim_from_left,
    is_one,
    shape_of,
    with_dim_replaced,
)
from nestvmap.batching.toolkit.gathers import map_index, ramp, take_along
from nestvmap.batching.toolkit.per_example import has_many_rows, is_large, moved
from nestvmap.kernels.backend import is_compiled
from nestvmap.kernels.segment import segment_flip


def _flip_lines(x: BatchedNested) -> BatchedNested:
    """Reverse the innermost ragged dim, for which a row's index needs none of its coordinates."""
    offsets = x.grid.segments(len(x.axes) - 1, x.device).offsets(x.device)
    if (
        x.run.traced
        or x.packed.ndim == 1
        or not (planes := x.packed.movedim(0, -1)).is_contiguous()
    ):
        return x.like(segment_flip(x.packed, offsets))
    # Each plane of pixels has lines of its own.
    firsts = torch.arange(planes.shape[:-1].numel(), device=x.device) * x.grid.total
    offsets = torch.constant_pad_nd((firsts[:, None] + offsets[1:]).flatten(), (1, 0))
    return x.like(segment_flip(planes.flatten(), offsets).view(planes.shape).movedim(-1, 0))


@rule("flip", keeps_order=True)
def flip(input: BatchedNested, *which: Any, dims: Any = None) -> BatchedNested:
    named = [dim_from_left(input, d) for d in as_sequence(which, dims)]
    if len(set(named)) < len(named):
        raise Decline("a dim is repeated")
    innermost = input.axes and named == [input.axes[-1]]
    if innermost and (
        is_compiled("segment_flip", input.packed) or not is_large(input.dims, input.device)
    ):
        return _flip_lines(input)
    if not all_fixed(input, named) and has_many_rows(input.dims, input.device):
        return moved(torch.flip, [input, named], input.dims, input.axes)
    x, fixed = input, [input.physical(d) for d in named if d not in input.axes]
    if fixed:
        x = x.like(x.packed.flip(fixed))
    for d in named:
        if d in x.axes:
            n = x.dims[d]
            x = take_along(x, d, map_index(lambda i, n: n - 1 - i, n, x.device, n))
    return x


@rule("fliplr", keeps_order=True)
def fliplr(input: BatchedNested) -> BatchedNested:
    return flip(input, 1)


@rule("flipud Tensor.__reversed__", keeps_order=True)
def flipud(input: BatchedNested) -> BatchedNested:
    return flip(input, 0)


@rule("rot90")
def rot90(input: BatchedNested, k: int = 1, dims: Sequence[int] = (0, 1)) -> BatchedNested:
    a, b = (dim_from_left(input, d) for d in dims)
    if a == b:
        raise Decline("the dims are the same")
    turns = int(k % 4)
    if turns and has_many_rows(input.dims, input.device):
        shape = transpose(input, a, b).dims if turns % 2 else input.dims
        return moved(torch.rot90, [input, turns, (a, b)], shape)
    x = flip(input, [(), (b,), (a, b), (a,)][turns])
    return transpose(x, a, b) if turns % 2 else x


@rule("roll", keeps_order=True)
def roll(input: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    shifts, named = (
        [as_size(k) for k in as_sequence((shifts,))],
        as_sequence((() if dims is None else dims,)),
    )
    if type(input) is BatchedNested and has_many_rows(input.dims, input.device):
        along = [dim_from_left(input, d) for d in named]
        if not (along and all_fixed(input, along)) or any_ragged(shifts):
            return moved(lambda t, *k: t.roll(k, along), [input, *shifts], input.dims, input.axes)
    if not named:
        return reshaped(batched(roll(flat_ragged(input), shifts, 0)), shape_of(input))
    x = input
    for shift, d in zip(shifts, (dim_from_left(x, d) for d in named), strict=True):
        n = shape_of(x)[d]
        if type(n) is Size or type(shift) is Size:
            x = take_along(x, d, map_index(lambda i, k, n: (i - k) % n, n, x.device, shift, n))
        elif type(x) is BatchedNested:
            x = x.like(x.packed.roll(shift, x.physical(d)))
        else:
            x = x.roll(shift, d)
    return x


@rule("diff")
def diff(
    input: Tensor, n: Any = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Tensor:
    x, dim, order = input, dim_from_left(input, dim), as_size(n).__index__()
    parts = [t for t in (prepend, x, append) if t is not None]
    if order < 0 or any(t.ndim != x.ndim for t in parts):
        raise Decline("the order is negative, or the ranks differ")
    if order and len(parts) > 1:
        x = cat(parts, dim)
    subtract = torch.logical_xor if x.dtype == torch.bool else torch.sub
    for _ in range(order):
        x = subtract(sliced(x, dim, 1), sliced(x, dim, None, -1))
    return x


@rule("Tensor.unfold", alias=Alias.VIEW)
def unfold(input: Tensor, dimension: int, size: Any, step: Any) -> BatchedNested:
    x, dim, size, step = input, dim_from_left(input, dimension), as_size(size), as_size(step)
    n = shape_of(x)[dim]
    if type(x) is BatchedNested and not any(type(k) is Size for k in (n, size, step)):
        packed = x.packed.unfold(x.physical(dim), size, step)
        dims = [packed.shape[x.physical(d)] if d == dim else k for d, k in enumerate(x.dims)]
        return wrap(x.run, packed, (*dims, size), x.axes)
    for condition in (size >= 0, size <= n, step > 0):
        require_all(condition, "the window does not fit")
    count = (n - size) // step + 1
    shape = (*with_dim_replaced(shape_of(x), dim, count), size)
    if has_many_rows(shape, x.device):
        return moved(Tensor.unfold, [x, dim, size, step], shape)
    reserve(Frame(current(), shape), x.dtype.itemsize)
    starts = ramp(0, count, step, x.device)
    windows = take_along(x, dim, starts.unsqueeze(1) + ramp(0, size, 1, x.device))
    return movedim(windows, dim + 1, -1)


@rule("Tensor.repeat", keeps_order=True)
def repeat(input: Tensor, *counts: Any, repeats: Any = None) -> Tensor:
    times = [as_size(k) for k in as_sequence(counts, repeats)]
    x, extra = input, len(times) - input.ndim
    require_all(extra >= 0, "there are fewer counts than dims")
    if extra:
        x = x[(None,) * extra]
    varying = [d for d, n in enumerate(shape_of(x)) if type(n) is Size or type(times[d]) is Size]
    fixed = [1 if d in varying else k for d, k in enumerate(times)]
    for k in times:
        require_all(k >= 0, "a count is negative")
    dims = [n if is_one(k) else n * k for n, k in zip(shape_of(x), times)]
    reserve(Frame(current(), dims), x.dtype.itemsize)
    if not all(is_one(times[d]) for d in varying) and has_many_rows(dims, x.device):
        return moved(Tensor.repeat, [x, *times], dims, getattr(x, "axes", ()))
    if type(x) is not BatchedNested:
        x = x.repeat(fixed)
    elif any(k != 1 for k in fixed):
        x = x.like(x.packed.repeat(1, *(k for d, k in enumerate(fixed) if d not in x.axes)))
    for d in varying:
        n = shape_of(x)[d]
        if type(times[d]) is Size or times[d] != 1:
            x = take_along(x, d, map_index(torch.remainder, n * times[d], x.device, n))
    return x


@rule("tile", keeps_order=True)
def tile(input: Tensor, *counts: Any, dims: Any = None) -> Tensor:
    times = as_sequence(counts, dims)
    return repeat(input, [*[1] * (input.ndim - len(times)), *times])


def _repeated_positions(repeats: Tensor, n: Any) -> Tensor:
    """Each of `arange(n)`, as often as `repeats` says."""
    if repeats.ndim > 1 or repeats.dtype not in (torch.int64, torch.int32):
        raise Decline("the repeats are not a vector of integers")
    if repeats.ndim and not same(shape_of(repeats)[0], 1):
        require_all(shape_of(repeats)[0] == n, "the repeats do not match the dim")
    line = flat_ragged(expand(repeats, [n]))
    run, device, counts = line.run, line.device, line.packed.long()
    run.require(counts >= 0, "a count is negative")
    size = read_size(run, kernels.segment_sum(counts, line.grid.offsets(device)))
    rows = kernels.reference.repeated(counts, size.partition.total)
    return wrap(run, line.grid.coordinate(0, device).index_select(0, rows), (size,), (0,))


def _varies(repeats: Any) -> bool:
    """A compiler cannot read shared counts, so they make a ragged dim as per-example ones do."""
    return is_batched(repeats) or (isinstance(repeats, Tensor) and current().traced)


@rule("repeat_interleave")
def repeat_interleave(
    input: Any = None, repeats: Any = None, dim: Any = None, *, output_size: Any = None
) -> Tensor:
    if input is None or repeats is None:
        counts = repeats if input is None else input
        (n,) = shape_of(counts)
        every = ramp(0, n, 1, counts.device).to(counts.dtype)
        return repeat_interleave(every, counts, 0, output_size=output_size)
    x, dim = (input.flatten(), 0) if dim is None else (input, dim_from_left(input, dim))
    n = shape_of(x)[dim]
    if not isinstance(repeats, Tensor):
        repeats = as_size(repeats)
        require_all(repeats >= 0, "a count is negative")
        reserve(
            Frame(current(), with_dim_replaced(shape_of(x), dim, n * repeats)), x.dtype.itemsize
        )
    if type(x) is BatchedNested and type(n) is not Size and not _varies(repeats):
        out = x.like(x.packed.repeat_interleave(repeats, x.physical(dim)))
    elif isinstance(repeats, Tensor):
        out = take_along(x, dim, _repeated_positions(repeats, n))
    elif has_many_rows(dims := with_dim_replaced(shape_of(x), dim, n * repeats), x.device):
        out = moved(Tensor.repeat_interleave, [x, repeats, dim], dims, getattr(x, "axes", ()))
    else:
        out = take_along(x, dim, map_index(torch.floor_divide, n * repeats, x.device, repeats))
    if output_size is not None:
        require_all(
            out.dims[dim] == as_size(output_size), "output_size is not the size of the output"
        )
    return out


@rule("torch.channel_shuffle", keeps_order=True)
def channel_shuffle(input: BatchedNested, groups: int) -> Tensor:
    require_all(input.ndim > 2 and input.dims[1] > 0, "there are no channels")
    return input.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def copy_of_view(op: Op) -> Op:
    name = op.__name__.removesuffix("_copy")
    return lambda input, *args, **kwargs: getattr(input, name)(*args, **kwargs)


family(
    copy_of_view,
    """
    narrow_copy torch.select_copy torch.diagonal_copy torch.expand_copy torch.permute_copy
    torch.squeeze_copy torch.unsqueeze_copy torch.t_copy torch.transpose_copy torch.unfold_copy
    torch.view_copy torch.unbind_copy torch.split_copy torch.split_with_sizes_copy torch.detach_copy
    """,
)


@rule("torch.slice_copy")
def slice_copy(
    input: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    return sliced(input, dim_from_left(input, dim), start, end, step)


@rule("torch.alias_copy")
def alias_copy(input: Tensor) -> Tensor:
    return input.clone()
