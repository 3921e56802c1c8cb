"""Views of one place or one range of a dim, and of the pieces that a dim is split into."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching import algebra
from nestvmap.batching.arithmetic import LIMIT, branch, larger, smaller
from nestvmap.batching.layout import as_size, axes_without, batched, to_fixed
from nestvmap.batching.plan import planned, view
from nestvmap.batching.reasons import Divergence
from nestvmap.batching.registry import Alias, Op, family, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, dense, wrap
from nestvmap.batching.toolkit.checks import require_all
from nestvmap.batching.toolkit.dims import dim_from_left, shape_of, with_dim_replaced
from nestvmap.batching.toolkit.gathers import as_dense_stack, in_range, ramp, take, take_along
from nestvmap.batching.toolkit.per_example import examples_of, has_many_rows, moved
from nestvmap.kernels.transfer import upload


def from_start(index: Any, n: Any) -> Any:
    """An index (an int or `Size`) counted from the start, where a negative one is from the end."""
    if type(index) is not Size:
        return index if index >= 0 else n + index
    if index.at_least(0):
        return index
    return n + index if index.at_most(-1) else index + n * (index < 0)


def at_most(size: Any, n: Any) -> Any:
    """`smaller(size, n)`, but under a compiler `size` itself wherever that can be shown."""
    if type(size) is Size and size.run.traced and size is not n:
        if type(n) is Size:
            spare: Any = n - size
            if spare.at_least(0):
                return size
        elif algebra.compare(operator.le, size.guarded, (n, n)):
            return size
    return smaller(size, n)


def section(x: Tensor, dim: int, start: Any, length: Any, step: Any = 1) -> Tensor:
    """`length` elements of `dim` from `start` on, which are known to be there."""
    dims = shape_of(x)
    if type(length) is Size and length is dims[dim]:
        return x
    if Size not in (type(dims[dim]), type(start), type(length), type(step)):
        part = slice(start, start + length * step, step)
        if type(x) is not BatchedNested:
            return x[(*(slice(None),) * dim, part)]
        return x.like(x.packed[(*(slice(None),) * x.physical(dim), part)])
    if type(x) is BatchedNested and x.axes == (dim,) and type(length) is Size:
        return _rows(x, dim, start, length, step)
    return cropped(x, {dim: (start, length, step)})


def _rows(x: BatchedNested, dim: int, start: Any, length: Size, step: Any) -> Tensor:
    """A section of the one ragged dim."""
    dims, device = with_dim_replaced(x.dims, dim, length), x.device
    if (whole := as_dense_stack(x, dim)) is not None:
        known: list[Any] = [k.constant if type(k) is Size else k for k in (start, length, step)]
        if None not in known:
            first, count, stride = known
            packed = whole[:, first : first + count * stride : stride].flatten(0, 1)
            return wrap(x.run, packed, dims, x.axes)
    if type(step) is Size:
        return take_along(x, dim, ramp(start, length, step, device))
    if has_many_rows((length,), device):
        return cropped(x, {dim: (start, length, step)})
    starts, partition = x.dims[dim].partition.offsets(device), length.partition
    if type(start) is Size:
        starts = starts[:-1] + start.partition.on(device)
    elif start:
        starts = starts + start
    rows = starts.index_select(0, partition.owners(device))
    rows.add_(partition.positions(device), alpha=step)
    return wrap(x.run, x.packed.index_select(0, rows), dims, x.axes)


def cropped(x: Tensor, ranges: dict[int, tuple[Any, Any, Any]]) -> Tensor:
    """The `section`s of several dims, given in rising order, with no larger tensor in between."""
    dims, axes = list(shape_of(x)), getattr(x, "axes", ())
    for d, (_, length, _) in ranges.items():
        dims[d] = length
    if has_many_rows(dims, x.device):
        parts: list[Any] = [[slice(None)] * current().count] * (max(ranges) + 1)
        for d, numbers in ranges.items():
            parts[d] = [slice(a, a + n * k, k) for a, n, k in zip(*map(examples_of, numbers))]
        keys = zip(*parts)
        return moved(lambda t: t[next(keys)], [x], dims, axes)
    first, last = min(ranges), max(ranges)
    if first == last:
        return take_along(x, first, ramp(*ranges[first], x.device))
    if not axes and last - first < len(ranges) and all(type(dims[d]) is Size for d in ranges):
        at = {d: ramp(*k, x.device)[(..., *(None,) * (last - d))] for d, k in ranges.items()}
        return take(x, at, first)
    for d, numbers in ranges.items():
        x = section(x, d, *numbers)
    return x


def sliced(x: Tensor, dim: int, start: Any = None, stop: Any = None, step: Any = None) -> Tensor:
    """`x[start:stop:step]` along `dim`. Equal lengths come out as the same `Size`."""
    return section(x, dim, *slice_range(shape_of(x)[dim], start, stop, step))


def slice_range(n: Any, start: Any, stop: Any, step: Any) -> tuple[Any, Any, Any]:
    """The start, length and step of a slice of a dim of size `n`."""
    start, step = (0 if start is None else _bound(start)), (1 if step is None else _bound(step))
    require_all(step > 0, "a step is not positive")
    if type(start) is int and start < 0 and stop is None:
        length = smaller(-start, n)
        start = n - length
    else:
        if type(start) is Size or start < 0:
            start = larger(from_start(start, n), 0)
        if stop is None:
            stop = n
        elif type(stop := _bound(stop)) is int and stop < 0:
            stop = n + stop
        else:
            stop = at_most(from_start(stop, n), n)
        length = stop if type(start) is int and start == 0 else stop - start
        if length is not n and not (type(length) is Size and length.at_least(0)):
            length = larger(length, 0)
    if type(step) is Size or step != 1:
        length = (length + (step - 1)) // step
    return start, length, step


def _bound(k: Any) -> Any:
    if type(k) is int and -(2**31) < k < 2**31:
        return k
    k = as_size(k)
    return k if type(k) is Size else max(-LIMIT // 4, min(k, LIMIT // 4))


def _place(index: Any, n: Any, device: torch.device) -> Tensor:
    """A number as an index from 0 up. It is checked where the sizes are, not on the device."""
    run = current()
    given = (
        batched(index, run.host) if type(index) is Size else torch.full((), index, device=run.host)
    )
    return dense(run, upload(batched(in_range(given, n)).packed, device))


@rule("select", alias=Alias.VIEW)
@planned
def select(input: Tensor, dim: int, index: Any) -> Any:
    x, dim = input, dim_from_left(input, dim)
    n = shape_of(x)[dim]
    if type(index) is BatchedNested:
        index = dense(index.run, index.packed.view(index.run.count).long())
        return take_along(x, dim, in_range(index, n, reads=True))
    index = as_size(index)
    if type(index) is Size:
        return take_along(x, dim, _place(index, n, x.device))
    if type(x) is not BatchedNested:
        return x.select(dim, index)
    dims = with_dim_replaced(x.dims, dim)
    if type(n) is not Size:
        return view(x, dims, axes_without(x.axes, [dim]), torch.select, x.physical(dim), index)
    # A compiler may read before it asserts, which the general way allows for.
    if len(x.axes) > 1 or (x.run.traced and not n.guard_at_least(max(index + 1, -index))):
        return take_along(x, dim, _place(index, n, x.device))
    return view(x, dims, (), _row_of_each, n, index)


def _row_of_each(packed: Tensor, n: Size, index: int) -> Tensor:
    n.require_at_least(index + 1 if index >= 0 else -index, "an index is out of range")
    offsets = n.partition.offsets(packed.device)
    rows = offsets[:-1] if index >= 0 else offsets[1:]
    return packed.index_select(0, rows + index if index else rows)


@rule("narrow", alias=Alias.VIEW)
def narrow(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    if isinstance(start, Tensor) and start.ndim:
        raise Decline("the start is not a scalar")
    dim = dim_from_left(input, dim)
    n, length = shape_of(input)[dim], as_size(length)
    start = from_start(as_size(start), n)
    for condition in (start >= 0, length >= 0, start + length <= n):
        require_all(condition, "the range is not within the dim")
    return section(input, dim, start, length)


@rule("unbind", alias=Alias.VIEW)
@planned
def unbind(input: BatchedNested, dim: int = 0) -> Any:
    dim = dim_from_left(input, dim)
    if dim in input.axes:
        input.dims[dim].item(Divergence.SLICES)
    x = to_fixed(input, [dim])
    dims, axes = with_dim_replaced(x.dims, dim), axes_without(x.axes, [dim])
    return view(x, dims, axes, torch.unbind, x.physical(dim))


def _agreed(count: Any) -> int:
    return count.item(Divergence.PIECES) if type(count) is Size else count


@rule("split_with_sizes unsafe_split_with_sizes", alias=Alias.VIEW)
@planned
def split_with_sizes(input: Tensor, split_sizes: Sequence[Any], dim: int = 0) -> Any:
    x, dim, sizes = input, dim_from_left(input, dim), [as_size(k) for k in split_sizes]
    n = shape_of(x)[dim]
    if type(x) is BatchedNested and not any(type(k) is Size for k in (n, *sizes)):
        return view(x, x.dims, x.axes, torch.split_with_sizes, sizes, x.physical(dim))
    starts = [0, *itertools.accumulate(sizes)]
    for condition in (*(k >= 0 for k in sizes), starts[-1] == n):
        require_all(condition, "the sizes do not add up to the dim")
    return tuple(section(x, dim, start, k) for start, k in zip(starts, sizes))


def _pieces(x: Tensor, dim: int, size: Any, count: int) -> Any:
    last = shape_of(x)[dim] - size * (count - 1)
    return split_with_sizes.decide(x, [*[size] * (count - 1), last], dim)


@rule("Tensor.split unsafe_split", alias=Alias.VIEW)
@planned
def split(input: Tensor, split_size: Any, dim: int = 0) -> Any:
    if isinstance(split_size, (tuple, list)):
        return split_with_sizes.decide(input, split_size, dim)
    dim, size = dim_from_left(input, dim), as_size(split_size)
    n = shape_of(input)[dim]
    require_all((size > 0) | ((size == 0) & (n == 0)), "the size of a piece is not positive")
    return _pieces(input, dim, size, _agreed(larger(-(-n // larger(size, 1)), 1)))


@rule("torch.split", alias=Alias.VIEW)
@planned
def split_function(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> Any:
    return split.decide(tensor, split_size_or_sections, dim)


@rule("chunk unsafe_chunk", alias=Alias.VIEW)
@planned
def chunk(input: Tensor, chunks: Any, dim: int = 0) -> Any:
    x, dim, chunks = input, dim_from_left(input, dim), _agreed(as_size(chunks))
    n = shape_of(x)[dim]
    if type(x) is BatchedNested and type(n) is not Size:
        return view(x, x.dims, x.axes, torch.chunk, chunks, x.physical(dim))
    require_all(chunks > 0, "the number of chunks is not positive")
    size = (n + (chunks - 1)) // chunks
    if type(n) is Size and n.run.traced and branch(n, operator.gt, (chunks - 1) ** 2):
        return _pieces(x, dim, size, chunks)
    # An empty dim gives all the chunks; a short one gives fewer.
    count = -(-n // larger(size, 1)) + chunks * (n == 0)
    return _pieces(x, dim, size, _agreed(count))


@rule("tensor_split", alias=Alias.VIEW)
def tensor_split(input: Tensor, *args: Any, dim: int = 0, **named: Any) -> tuple[Tensor, ...]:
    (where,) = args[:1] or named.values()
    dim = dim_from_left(input, args[1] if len(args) > 1 else dim)
    if isinstance(where, Tensor):
        if where.dtype != torch.int64 or where.ndim > 1:
            raise Decline("the indices are not a vector of int64")
        where = batched(where) if current().traced else where
        where = where.unbind() if where.ndim else where
    if isinstance(where, (tuple, list)):
        return tuple(sliced(input, dim, a, b) for a, b in itertools.pairwise([0, *where, None]))
    n, count = shape_of(input)[dim], _agreed(as_size(where))
    require_all(count > 0, "the number of sections is not positive")
    return split_with_sizes(input, [(n + (count - 1 - k)) // count for k in range(count)], dim)


def even_split(op: Op) -> Op:
    def apply(input: Tensor, *args: Any, **named: Any) -> tuple[Tensor, ...]:
        (where,) = args or named.values()
        dim = {"h": min(input.ndim - 1, 1), "v": 0, "d": 2}[op.__name__[0]]
        if op.__name__ == "vsplit" and input.ndim < 2:
            raise Decline("vsplit needs two dims")
        if not isinstance(where, (tuple, list)):
            require_all(shape_of(input)[dim] % as_size(where) == 0, "the sections are not equal")
        return tensor_split(input, where, dim)

    return apply


family(even_split, "hsplit vsplit dsplit", alias=Alias.VIEW)
