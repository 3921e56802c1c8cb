"""Reading an operand's shape, and the arguments that name its dims."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.plan import Plan, planned, view
from nestvmap.batching.signals import Decline, Unmet
from nestvmap.batching.size import Size
from nestvmap.batching.tensor import BatchedNested


def shape_of(x: Tensor) -> tuple[Any, ...]:
    """One example's shape, for a per-example or shared tensor. A ragged dim is a `Size`."""
    return x.dims if type(x) is BatchedNested else tuple(x.shape)


def dim_from_left(x: Tensor, dim: Any) -> int:
    """`dim` counted from the left, for a per-example or shared tensor that must have it."""
    if not x.ndim:  # some ops allow dims 0 and -1 here, and the fallback knows which
        raise Unmet("the tensor has no dims")
    return range(x.ndim)[dim]


def reduced_dims(x: BatchedNested, dim: Any) -> list[int]:
    """The dims that a reduction's `dim` names, in order. None and () name all."""
    if type(dim) is int:
        return [dim] if 0 <= dim < x.ndim else [x.wrap_dim(dim)][: x.ndim]
    if dim is not None and not isinstance(dim, (tuple, list)):
        dim = (dim,)
    if not dim:
        return list(range(x.ndim))
    dims = sorted({x.wrap_dim(d) for d in dim})
    if len(dims) < len(dim):
        raise Decline("a dim is repeated")
    return dims[: x.ndim]


def as_sequence(values: Sequence[Any], named: Any = None) -> Sequence[Any]:
    """The argument of an op that takes both `f(1, 2)` and `f((1, 2))`, or a keyword."""
    if named is not None:
        values = (named,)
    return values[0] if len(values) == 1 and isinstance(values[0], (tuple, list)) else values


def with_dim_replaced(dims: Sequence[Any], dim: int, *sizes: Any) -> tuple[Any, ...]:
    """A shape with these sizes in place of the one at `dim`."""
    return (*dims[:dim], *sizes, *dims[dim + 1 :])


def is_one(size: Any) -> bool:
    """Whether this is a fixed 1, which broadcasts without touching any rows."""
    return type(size) is not Size and size == 1


def any_ragged(sizes: Sequence[Any]) -> bool:
    return any(type(n) is Size for n in sizes)


def ragged_dims_in(dims: Iterable[Any]) -> list[int]:
    """The indices of the ragged dims in a shape."""
    return [i for i, n in enumerate(dims) if type(n) is Size]


def all_fixed(x: BatchedNested, dims: Sequence[int]) -> bool:
    """Whether none of these dims of `x` is ragged."""
    return set(dims).isdisjoint(x.axes)


@planned
def permuted(x: BatchedNested, order: Sequence[int]) -> Plan:
    """A view of `x` with its dims in this order, which is known to be a permutation."""
    fixed = (0, *(x.physical(d) for d in order if d not in x.axes))
    move = None if list(fixed) == sorted(fixed) else torch.permute
    return view(x, [x.dims[d] for d in order], tuple(map(order.index, x.axes)), move, fixed)
