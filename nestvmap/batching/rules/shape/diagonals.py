"""Triangles and diagonals."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.arithmetic import larger, smaller
from nestvmap.batching.layout import as_size, batched, positions
from nestvmap.batching.memory.ownership import takes_patch
from nestvmap.batching.registry import Alias, Op, decomposition, family, rule
from nestvmap.batching.rules.index.indexing import overwrite
from nestvmap.batching.rules.shape.slicing import at_most
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.tensor import BatchedNested, wrap
from nestvmap.batching.toolkit.checks import common_size, require_all
from nestvmap.batching.toolkit.creation import frame_of, packed_shape, refuse_leaf, reserve_copy
from nestvmap.batching.toolkit.dims import dim_from_left, shape_of
from nestvmap.batching.toolkit.gathers import number_per_row, ramp, take
from nestvmap.batching.toolkit.literals import as_scalar
from nestvmap.batching.toolkit.per_example import has_many_rows, moved
from nestvmap.kernels.reference import as_column


def _place(x: BatchedNested, dim: int) -> Tensor:
    """Each element's index along `dim`, to broadcast against `x.packed`."""
    if dim in x.axes:
        return as_column(x.grid.coordinate(x.axes.index(dim), x.device), x.packed.ndim)
    return as_column(torch.arange(x.dims[dim], device=x.device), x.packed.ndim - x.physical(dim))


def _per_element(x: BatchedNested, k: Any) -> Any:
    """An int or `Size`, to broadcast against `x.packed`."""
    return as_column(number_per_row(k, x.grid, x.device), x.packed.ndim) if type(k) is Size else k


def triangle(op: Op) -> Op:
    dropped = torch.gt if op.__name__ == "tril" else torch.lt

    def apply(input: Tensor, diagonal: Any = 0) -> BatchedNested:
        x, offset = batched(input), as_size(diagonal)
        rows, columns = dim_from_left(x, -2), dim_from_left(x, -1)
        reserve_copy(x)
        if type(offset) is not Size and rows not in x.axes and columns not in x.axes:
            return x.like(op(x.packed, offset))
        if has_many_rows(x.dims, x.device):
            return moved(op, [x, offset], x.dims, x.axes)
        mask = dropped(_place(x, columns) - _place(x, rows), _per_element(x, offset))
        return x.like(x.packed.masked_fill(mask, 0))

    return apply


family(triangle, "tril triu", keeps_order=True)


@rule("diagonal", alias=Alias.VIEW)
def diagonal(input: Tensor, offset: Any = 0, dim1: int = 0, dim2: int = 1) -> BatchedNested:
    x, offset, a, b = input, as_size(offset), dim_from_left(input, dim1), dim_from_left(input, dim2)
    dims = shape_of(x)
    require_all(a != b, "the dims are the same")
    if type(x) is BatchedNested and not any(type(k) is Size for k in (offset, dims[a], dims[b])):
        packed = x.packed.diagonal(offset, x.physical(a), x.physical(b))
        rest = [n for d, n in enumerate(dims) if d not in (a, b)]
        axes = tuple(d - (d > a) - (d > b) for d in x.axes)
        return wrap(x.run, packed, (*rest, packed.shape[-1]), axes)
    starts = {a: larger(-offset, 0), b: larger(offset, 0)}
    length = larger(at_most(dims[a] - starts[a], dims[b] - starts[b]), 0)
    return take(x, {d: ramp(k, length, 1, x.device) for d, k in starts.items()}, x.ndim - 2)


@rule("linalg.diagonal", alias=Alias.VIEW)
def matrix_diagonal(A: Tensor, *, offset: Any = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return diagonal(A, offset, dim1, dim2)


@rule("diagonal_scatter")
def diagonal_scatter(
    input: Tensor, src: Tensor, offset: Any = 0, dim1: int = 0, dim2: int = 1
) -> BatchedNested:
    x = batched(input)
    return overwrite(x, lambda t: diagonal(t, offset, dim1, dim2), src, x.ndim, exact=True)


@rule("diag_embed", keeps_order=True)
def diag_embed(input: Tensor, offset: Any = 0, dim1: int = -2, dim2: int = -1) -> BatchedNested:
    x, offset = batched(input), as_size(offset)
    *dims, n = x.dims
    for d in sorted(x.wrap_dim(d, extra=1) for d in (dim1, dim2)):
        dims.insert(d, n + abs(offset))
    frame = frame_of(dims)
    blank = frame.wrap(x.packed.new_zeros(packed_shape(frame, x.dtype)))
    return diagonal_scatter(blank, x, offset, dim1, dim2)


@rule("diag", keeps_order=True)
def diag(input: Tensor, diagonal: Any = 0) -> Tensor:
    require_all(input.ndim in (1, 2), "the input is not a vector or a matrix")
    return (
        diag_embed(input, diagonal) if input.ndim == 1 else matrix_diagonal(input, offset=diagonal)
    )


@rule("diagflat", keeps_order=True)
def diagflat(input: Tensor, offset: Any = 0) -> Tensor:
    return diag_embed(input.flatten(), offset)


@rule("Tensor.fill_diagonal_")
def fill_diagonal_(input: BatchedNested, fill_value: Any, wrap: bool = False) -> Any:
    x = input
    if x.ndim == 2 and not wrap and takes_patch(x):
        return overwrite(x, diagonal, as_scalar(fill_value, x.dtype, x.device), 2)
    first = _place(x, 0)
    if x.ndim == 2 and wrap:  # a tall matrix starts again after skipping a row
        first = first % (_per_element(x, x.dims[1]) + 1)
    on = first == _place(x, dim_from_left(x, 1))
    for d in range(1, x.ndim) if x.ndim > 2 else ():
        common_size(x.dims[0], x.dims[d])
        on = on & (first == _place(x, d))
    return x.masked_fill(
        x.like(on.expand(x.packed.shape)), as_scalar(fill_value, x.dtype, x.device)
    )


@rule("torch.eye", keeps_order=True)
def eye(n: Any, m: Any = None, **options: Any) -> BatchedNested:
    refuse_leaf(options)
    frame, sample = frame_of([n, n if m is None else m]), torch.empty((), **options)
    shape = packed_shape(frame, sample.dtype)
    if len(frame.axes) == 2:  # index the ones only
        line = positions(smaller(*frame.dims), sample.device)
        rows = frame.grid.locate(line.grid.owners(sample.device), [line.packed] * 2)
        return frame.wrap(sample.new_zeros(shape).index_fill_(0, rows, 1))
    x = frame.wrap(sample.expand(shape))
    return x.like((_place(x, 0) == _place(x, 1)).expand(x.packed.shape).to(sample.dtype))


def _triangle_indices(name: str) -> None:
    @decomposition(f"torch.{name}_indices", keeps_order=True)
    def indices(row: Any, col: Any, offset: Any = 0, **options: Any) -> Tensor:
        dtype = options.pop("dtype", None) or torch.int64
        if dtype not in (torch.int64, torch.int32):
            raise Decline("the dtype is not one for indices")
        mask = getattr(torch.ones(row, col, dtype=torch.bool, **options), name)(offset)
        return mask.nonzero().t().to(dtype)


_triangle_indices("tril")
_triangle_indices("triu")
