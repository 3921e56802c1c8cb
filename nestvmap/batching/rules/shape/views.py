"""Views that permute, add, drop or repeat dims. Most change only the wrapper's metadata."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching import layout
from nestvmap.batching.arithmetic import branch
from nestvmap.batching.layout import Frame, as_size, axes_without, batched, to_fixed
from nestvmap.batching.plan import Plan, planned, view
from nestvmap.batching.registry import Alias, family, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap
from nestvmap.batching.toolkit.dims import as_sequence, permuted, shape_of


@rule("permute", alias=Alias.VIEW)
@planned
def permute(input: BatchedNested, *order: Any, dims: Any = None) -> Plan:
    order = tuple(input.wrap_dim(d) for d in as_sequence(order, dims))
    if sorted(order) != list(range(input.ndim)):
        raise Decline("the dims are not a permutation")
    return permuted.decide(input, order)


@rule("transpose swapdims", alias=Alias.VIEW)
@planned
def transpose(input: BatchedNested, dim0: int, dim1: int) -> Plan:
    a, b = input.wrap_dim(dim0), input.wrap_dim(dim1)
    return permuted.decide(input, [b if d == a else a if d == b else d for d in range(input.ndim)])


@rule("swapaxes", alias=Alias.VIEW)
@planned
def swapaxes(input: BatchedNested, axis0: int, axis1: int) -> Plan:
    return transpose.decide(input, axis0, axis1)


@rule("Tensor.T", alias=Alias.VIEW)
@planned
def reverse_dims(input: BatchedNested) -> Plan:
    return permuted.decide(input, range(input.ndim)[::-1])


@rule("t", alias=Alias.VIEW)
@planned
def t(input: BatchedNested) -> Plan:
    if input.ndim > 2:
        raise Decline("t() needs at most two dims")
    return reverse_dims.decide(input)


@rule("Tensor.mT", alias=Alias.VIEW)
@planned
def matrix_transpose(input: BatchedNested) -> Plan:
    if not input.ndim:  # torch accepts it, with a warning
        raise Decline("the tensor has no dims")
    return transpose.decide(input, -2, -1)


@rule("Tensor.mH adjoint", alias=Alias.MAYBE)
def adjoint(input: BatchedNested) -> BatchedNested:
    return matrix_transpose(input.like(input.packed.conj()))


@rule("Tensor.H", alias=Alias.MAYBE)
def hermitian(input: BatchedNested) -> BatchedNested:
    if input.ndim != 2:
        raise Decline("H needs a matrix")
    return adjoint(input)


@rule("movedim moveaxis", alias=Alias.VIEW)
@planned
def movedim(input: BatchedNested, source: Any, destination: Any) -> Plan:
    sources, places = (
        [input.wrap_dim(d) for d in as_sequence((ds,))] for ds in (source, destination)
    )
    order = [d for d in range(input.ndim) if d not in sources]
    if len(set(places)) != len(sources):
        raise Decline("the dims do not match")
    for place, d in sorted(zip(places, sources, strict=True)) if input.ndim else ():
        order.insert(place, d)
    return permute.decide(input, order)


@rule("unsqueeze", alias=Alias.VIEW, keeps_order=True)
@planned
def unsqueeze(input: BatchedNested, dim: int) -> Plan:
    dim = input.wrap_dim(dim, extra=1)
    dims, axes = (*input.dims[:dim], 1, *input.dims[dim:]), [a + (a >= dim) for a in input.axes]
    return view(input, dims, tuple(axes), torch.unsqueeze, input.physical(dim))


@rule("squeeze", alias=Alias.VIEW, keeps_order=True)
@planned
def squeeze(input: BatchedNested, *which: Any, dim: Any = None) -> Plan:
    named = as_sequence(which, dim) if which or dim is not None else range(input.ndim)
    dims = [input.wrap_dim(d) for d in named]
    if len(set(dims)) < len(dims):
        raise Decline("a dim is repeated")
    # If a ragged dim is 1 in only some examples the ranks differ, so this comparison must split.
    gone = [d for d in dims if input.ndim and branch(input.dims[d], operator.eq, 1)]
    x = to_fixed(input, gone)
    left = [size for d, size in enumerate(x.dims) if d not in gone]
    return view(x, left, axes_without(x.axes, gone), torch.squeeze, [x.physical(d) for d in gone])


@rule("expand broadcast_to", alias=Alias.VIEW)
@planned
def expand(input: Tensor, *sizes: Any, size: Any = None, implicit: bool = False) -> Any:
    dims = [as_size(d) for d in as_sequence(sizes, size)]
    shift = len(dims) - input.ndim
    for i, d in enumerate(dims):
        if type(d) is not Size and d == -1 and i >= shift:
            dims[i] = shape_of(input)[i - shift]
        elif type(d) is not Size and d < 0:
            raise Decline("a size is negative")
    if type(input) is BatchedNested and not shift:
        fixed = [d for d in dims if type(d) is not Size]
        kept = all(dims[a] is input.dims[a] for a in input.axes)
        if kept and len(fixed) + len(input.axes) == len(dims):
            return view(input, dims, input.axes, Tensor.expand, (-1, *fixed))
    for d in dims:
        if type(d) is Size:
            d.require_at_least(0, "a size is negative")
    return (
        layout.expand(input, dims) if any(map(is_batched, (input, *dims))) else input.expand(dims)
    )


@rule("expand_as", alias=Alias.VIEW)
@planned
def expand_as(input: Tensor, other: Tensor) -> Any:
    return expand.decide(input, shape_of(other))


@rule("broadcast_tensors", alias=Alias.MAYBE)
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    frame = Frame.of(tensors)
    return tuple(frame.wrap(frame.fill(x)) for x in tensors)


@rule("meshgrid", alias=Alias.MAYBE)
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    vectors = [batched(x) for x in as_sequence(tensors)]
    if any(x.ndim > 1 or x.dtype != vectors[0].dtype for x in vectors):
        raise Decline("the operands are not vectors of one dtype")
    places = list(range(len(vectors)))
    if {None: False, "ij": False, "xy": True}[indexing]:
        places[:2] = places[1::-1]
    return broadcast_tensors(
        *(
            x.reshape([x.numel() if d == place else 1 for d in range(len(vectors))])
            for x, place in zip(vectors, places)
        )
    )


def at_least(op: Any) -> Any:
    def apply(*tensors: Any) -> Any:
        def one(x: Tensor) -> Tensor:
            if type(x) is not BatchedNested:
                return op(x)
            for _ in range(x.ndim, rank):
                x = unsqueeze(x, -1 if x.ndim == 2 else 0)
            return x

        out = tuple(map(one, as_sequence(tensors)))
        return out[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else out

    rank = int(op.__name__[-2])
    return apply


family(at_least, "atleast_1d atleast_2d atleast_3d", alias=Alias.MAYBE)


@rule("view_as_real", alias=Alias.MAYBE)
def view_as_real(input: BatchedNested) -> BatchedNested:
    return wrap(input.run, torch.view_as_real(input.packed), (*input.dims, 2), input.axes)


@rule("view_as_complex", alias=Alias.MAYBE)
def view_as_complex(input: BatchedNested) -> BatchedNested:
    x = to_fixed(input, [input.ndim - 1])
    if not x.ndim:
        raise Decline("the tensor has no dims")
    return wrap(x.run, torch.view_as_complex(x.packed.contiguous()), x.dims[:-1], x.axes)
