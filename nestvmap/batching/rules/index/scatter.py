"""Reads and writes at the places that an index tensor gives along one dim."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap.batching.arithmetic import larger
from nestvmap.batching.layout import Frame, agree, as_size, batched, expand, to_fixed, to_ragged
from nestvmap.batching.memory.ownership import Patch, takes_patch
from nestvmap.batching.registry import Op, family, rule
from nestvmap.batching.rules.index.indexing import overwrite
from nestvmap.batching.rules.index.masks import flat_ragged
from nestvmap.batching.rules.shape.slicing import section, select, sliced
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, is_batched
from nestvmap.batching.toolkit.checks import common_size, require_all
from nestvmap.batching.toolkit.creation import reserve, reserve_copy
from nestvmap.batching.toolkit.dims import dim_from_left, shape_of, with_dim_replaced
from nestvmap.batching.toolkit.gathers import in_range, ramp, rows_of, take, take_along
from nestvmap.batching.toolkit.literals import as_scalar
from nestvmap.batching.toolkit.per_example import has_many_rows, moved
from nestvmap.kernels.reference import as_column


def _vector(index: Tensor) -> Tensor:
    require_all(index.ndim < 2, "the index is not a vector")
    return index if index.ndim else index.unsqueeze(0)


def _require_index_fits(index: Tensor, x: Tensor, free: int | None = None) -> None:
    """Decline unless `index` has x's rank, and is nowhere larger except along the dim `free`."""
    for d, (have, most) in enumerate(zip(shape_of(index), shape_of(x), strict=True)):
        if d != free and have is not most:
            require_all(have <= most, "the index is larger than a tensor that it addresses")


def _same_rows(x: Any, y: Any, dim: int) -> bool:
    """Whether an op along the fixed dim `dim` can take both buffers as they are."""
    return (
        type(x) is type(y) is BatchedNested
        and dim not in x.axes
        and x.axes == y.axes
        and all(x.dims[a] is y.dims[a] for a in x.axes)
    )


def _alike(x: Tensor, y: Tensor, dim: int) -> tuple[BatchedNested, BatchedNested]:
    """Both tensors, stored with the same dims ragged. `dim` is one of those."""
    x, y = batched(x), batched(y)
    for d in (*x.axes, *y.axes, dim):
        x, y = to_ragged(x, d), to_ragged(y, d)
    return x, y


def _as_before(x: BatchedNested, original: Tensor) -> BatchedNested:
    """`x` with every dim that is fixed in `original` stored as fixed again."""
    return to_fixed(x, [a for a in reversed(x.axes) if type(shape_of(original)[a]) is not Size])


def _updated(op: Op, original: Tensor, x: BatchedNested, *args: Any, **options: Any) -> Any:
    """`op(x.packed, ...)` as the new value of `original`, which `x` is with more dims ragged."""
    if takes_patch(original) and (x is original or x.axes == (0,)):  # the same order in memory
        write, shape = getattr(Tensor, f"{op.__name__}_"), x.packed.shape
        return Patch(lambda to: write(to.view(shape), *args, **options), x is not original)
    return _as_before(x.like(op(x.packed, *args, **options)), original)


def _target_rows(x: BatchedNested, y: BatchedNested, dim: int, at: Tensor) -> Tensor:
    """For y's rows, the rows of x at the same coordinates, but at `at` along `dim`."""
    grid, device = y.grid, y.device
    coordinates = [
        at if a == dim else as_column(grid.coordinate(y.axes.index(a), device), at.ndim)
        for a in x.axes
    ]
    return x.grid.locate(as_column(grid.owners(device), at.ndim), coordinates)


def _element_rows(x: BatchedNested, index: BatchedNested, dim: int) -> Tensor:
    """The row of x that each element of `index` addresses. An expanded index stays expanded."""
    packed = index.packed
    once = [slice(1 if d and step == 0 else None) for d, step in enumerate(packed.stride())]
    checked: Any = in_range(index.like(packed[tuple(once)]), x.dims[dim], negative=False)
    if x.axes == (dim,):
        return rows_of(x, checked).expand(packed.shape)
    return _target_rows(x, index, dim, checked.packed).expand(packed.shape)


def _ranges(x: Tensor, skipped: int) -> dict[int, Tensor]:
    """For the other dims of `x`, every coordinate, in shapes that broadcast against it."""
    return {
        d: ramp(0, n, 1, x.device)[(..., *(None,) * (x.ndim - 1 - d))]
        for d, n in enumerate(shape_of(x))
        if d != skipped
    }


@rule("gather", keeps_order=True)
def gather(input: Tensor, dim: int, index: Any, *, sparse_grad: bool = False) -> Tensor:
    if sparse_grad:
        raise Decline("the gradient is sparse")
    x: Any = input
    if not index.ndim:
        return select(gather(x, dim, index.unsqueeze(0)), 0, 0)
    dim = dim_from_left(x, dim)
    _require_index_fits(index, x, dim)
    if _same_rows(x, index, dim):
        return index.like(x.packed.gather(x.physical(dim), index.packed))
    if not getattr(x, "axes", ()):  # read in place what may be one table for all
        at = _ranges(index, dim) | {dim: in_range(index, shape_of(x)[dim], negative=False)}
        return take(x, at, 0)
    if len(x.axes) > 1 and has_many_rows(shape_of(index), x.device):
        return moved(torch.gather, [x, dim, index], shape_of(index), getattr(index, "axes", ()))
    x, picks = _alike(x, index, dim)
    return _as_before(picks.like(x.packed.gather(0, _element_rows(x, picks, dim))), index)


@rule("take_along_dim", keeps_order=True)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if indices.dtype != torch.int64:
        raise Decline("the indices are not int64")
    if dim is None:
        return index_select(input.flatten(), 0, indices.flatten())
    require_all(input.ndim == indices.ndim, "the ranks differ")
    x, dim = input, dim_from_left(input, dim)
    n = shape_of(x)[dim]
    width = larger(n, 1)
    if type(width) is Size:  # a shared tensor takes a size only through the pass
        indices = batched(indices)
    wrapped = indices % width  # as torch does, even beyond the end
    return take(x, _ranges(x, dim) | {dim: in_range(wrapped, n, negative=False)}, 0)


def scatter(op: Op) -> Op:
    def apply(input: Tensor, dim: int, index: Tensor, *args: Any, **options: Any) -> Tensor:
        src = args[0] if args else options.pop("src" if "src" in options else "value")
        x, picks, dim = batched(input), batched(index), dim_from_left(input, dim)
        _require_index_fits(picks, x, dim)
        reserve_copy(x)
        if is_batched(src) and not isinstance(src, Tensor):
            src = expand(as_scalar(src, x.dtype, x.device), picks.dims)
        if isinstance(src, Tensor):
            _require_index_fits(picks, src)
            for d, n in enumerate(picks.dims):
                src = section(src, d, 0, n)
        if _same_rows(x, picks, dim):
            along, at = x.physical(dim), picks.packed
        else:
            x, picks = _alike(x, picks, dim)
            along, at = 0, _element_rows(x, picks, dim)
        if isinstance(src, Tensor):
            src = Frame(x.run, picks.dims, picks.axes).fill(src)
        return _updated(op, input, x, along, at, src, *args[1:], **options)

    return apply


family(scatter, "scatter scatter_add scatter_reduce", keeps_order=True)


@rule("index_select", keeps_order=True)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    x, dim, index = input, dim_from_left(input, dim), _vector(index)
    if type(x) is BatchedNested and dim not in x.axes and type(index) is not BatchedNested:
        return x.like(x.packed.index_select(x.physical(dim), index))
    return take_along(x, dim, in_range(index, shape_of(x)[dim], negative=False))


def index_write(op: Op) -> Op:
    """Rule for an op that writes the slices of `source` along `dim` to the places in `index`."""

    def apply(
        input: Tensor, dim: int, index: Tensor, source: Any, *args: Any, **options: Any
    ) -> Any:
        x, dim, index = batched(input), dim_from_left(input, dim), _vector(index)
        reserve_copy(x)
        if is_batched(options.get("alpha")):
            source = source * as_scalar(options.pop("alpha"), x.dtype, x.device)
        if op.__name__ == "index_copy" and index.dtype != torch.int64:
            raise Decline("the index is not int64")
        wanted = with_dim_replaced(x.dims, dim, shape_of(index)[0])
        dims = [common_size(a, b) for a, b in zip(wanted, shape_of(source), strict=True)]
        source = expand(source, dims, [a for a in x.axes if type(dims[a]) is Size] or None)
        if type(index) is not BatchedNested and _same_rows(x, source, dim):
            return _updated(op, input, x, x.physical(dim), index, source.packed, *args, **options)
        x, source = _alike(x, source, dim)
        at = expand(in_range(index, x.dims[dim], negative=False), [source.dims[dim]]).packed
        if len(source.axes) > 1:
            at = at.index_select(0, source.grid.project((source.axes.index(dim),), x.device))
        rows = _target_rows(x, source, dim, at)
        return _updated(op, input, x, 0, rows, source.packed, *args, **options)

    return apply


family(index_write, "index_add index_copy index_reduce", keeps_order=True)


@rule("index_fill", keeps_order=True)
def index_fill(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    if index.dtype != torch.int64:
        raise Decline("the index is not int64")
    if not input.ndim:
        return index_fill(input.unsqueeze(0), dim, index, value).squeeze(0)
    x, dim = batched(input), dim_from_left(input, dim)
    if takes_patch(input) and not isinstance(value, Tensor):
        places = in_range(_vector(index), x.dims[dim])
        filler = as_scalar(value, x.dtype, x.device)
        return overwrite(x, lambda t: take_along(t, dim, places), filler, dim + 1)
    clear = torch.zeros((), dtype=torch.bool, device=x.device)
    chosen = expand(clear, [x.dims[dim]]).index_put((_vector(index),), ~clear)
    return x.masked_fill(chosen[(..., *(None,) * (x.ndim - 1 - dim))], value)


@rule("take", keeps_order=True)
def take_flat(input: Tensor, index: Tensor) -> Tensor:
    if index.dtype != torch.int64:
        raise Decline("the index is not int64")
    line = input.flatten()
    return take_along(line, 0, in_range(index, shape_of(line)[0]))


@rule("put")
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    if index.dtype != torch.int64:
        raise Decline("the index is not int64")
    places, values = flat_ragged(index), flat_ragged(source)
    common_size(places.dims[0], values.dims[0])
    values = places.like(agree(values.packed, places.grid))
    return flat_ragged(input).index_put((places,), values, accumulate).reshape(shape_of(input))


@rule("select_scatter")
def select_scatter(input: Tensor, src: Tensor, dim: int, index: Any) -> Tensor:
    x, dim = batched(input), dim_from_left(input, dim)
    return overwrite(x, lambda t: select(t, dim, index), src, dim + 1, exact=True)


@rule("slice_scatter")
def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    x, dim = batched(input), dim_from_left(input, dim)
    return overwrite(x, lambda t: sliced(t, dim, start, end, step), src, dim + 1, exact=True)


@rule("F.one_hot", keeps_order=True)
def one_hot(input: Tensor, num_classes: Any = -1) -> Tensor:
    if input.dtype != torch.int64:
        raise Decline("the input is not int64")
    count = as_size(num_classes)
    if type(count) is not Size and count == -1:
        count = as_size(input.max() + 1)
    require_all(count > 0, "there are no classes")
    reserve(Frame(current(), (*shape_of(input), count)), 8)
    if type(count) is not Size and type(input) is BatchedNested:
        packed = F.one_hot(input.packed, count)
        return Frame(input.run, (*input.dims, count), input.axes).wrap(packed)
    classes = in_range(input, count, negative=False)
    return (classes.unsqueeze(-1) == ramp(0, count, 1, input.device)).long()
