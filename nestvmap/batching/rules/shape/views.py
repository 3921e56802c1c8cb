"""Views that permute, add, drop or repeat dims. Most change only the wrapper's metadata."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching import layout
from nestvmap.batching.arithmetic import branch
from nestvmap.batching.layout import Frame, as_size, batched, to_fixed
from nestvmap.batching.registry import Alias, family, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap
from nestvmap.batching.toolkit.dims import as_sequence, permuted, shape_of


@rule("permute", alias=Alias.VIEW)
def permute(input: BatchedNested, *order: Any, dims: Any = None) -> BatchedNested:
    order = tuple(input.wrap_dim(d) for d in as_sequence(order, dims))
    if sorted(order) != list(range(input.ndim)):
        raise Decline("the dims are not a permutation")
    return permuted(input, order)


@rule("transpose swapdims", alias=Alias.VIEW)
def transpose(input: BatchedNested, dim0: int, dim1: int) -> BatchedNested:
    a, b = input.wrap_dim(dim0), input.wrap_dim(dim1)
    dims, axes, packed = list(input.dims), input.axes, input.packed
    if a == b:
        return wrap(input.run, packed, dims, axes)
    if a in axes or b in axes:
        order = list(range(input.ndim))
        order[a], order[b] = b, a
        return permuted(input, order)
    dims[a], dims[b] = dims[b], dims[a]
    return wrap(input.run, packed.transpose(input.physical(a), input.physical(b)), dims, axes)


@rule("swapaxes", alias=Alias.VIEW)
def swapaxes(input: BatchedNested, axis0: int, axis1: int) -> BatchedNested:
    return transpose(input, axis0, axis1)


@rule("Tensor.T", alias=Alias.VIEW)
def reverse_dims(input: BatchedNested) -> BatchedNested:
    packed, last = input.packed, input.ndim - 1
    if packed.ndim > 2:
        packed = packed.permute(0, *range(packed.ndim - 1, 0, -1))
    return wrap(input.run, packed, input.dims[::-1], tuple([last - a for a in input.axes]))


@rule("t", alias=Alias.VIEW)
def t(input: BatchedNested) -> BatchedNested:
    if input.ndim > 2:
        raise Decline("t() needs at most two dims")
    return reverse_dims(input)


@rule("Tensor.mT", alias=Alias.VIEW)
def matrix_transpose(input: BatchedNested) -> BatchedNested:
    if not input.ndim:  # torch accepts it, with a warning
        raise Decline("the tensor has no dims")
    return transpose(input, -2, -1)


@rule("Tensor.mH adjoint", alias=Alias.MAYBE)
def adjoint(input: BatchedNested) -> BatchedNested:
    return matrix_transpose(input.like(input.packed.conj()))


@rule("Tensor.H", alias=Alias.MAYBE)
def hermitian(input: BatchedNested) -> BatchedNested:
    if input.ndim != 2:
        raise Decline("H needs a matrix")
    return adjoint(input)


@rule("movedim moveaxis", alias=Alias.VIEW)
def movedim(input: BatchedNested, source: Any, destination: Any) -> BatchedNested:
    sources, places = (
        [input.wrap_dim(d) for d in as_sequence((ds,))] for ds in (source, destination)
    )
    order = [d for d in range(input.ndim) if d not in sources]
    if len(set(places)) != len(sources):
        raise Decline("the dims do not match")
    for place, d in sorted(zip(places, sources, strict=True)) if input.ndim else ():
        order.insert(place, d)
    return permute(input, order)


@rule("unsqueeze", alias=Alias.VIEW, keeps_order=True)
def unsqueeze(input: BatchedNested, dim: int) -> BatchedNested:
    dim = input.wrap_dim(dim, extra=1)
    return wrap(
        input.run,
        input.packed.unsqueeze(input.physical(dim)),
        (*input.dims[:dim], 1, *input.dims[dim:]),
        tuple(a + (a >= dim) for a in input.axes),
    )


@rule("squeeze", alias=Alias.VIEW, keeps_order=True)
def squeeze(input: BatchedNested, *which: Any, dim: Any = None) -> BatchedNested:
    named = as_sequence(which, dim) if which or dim is not None else range(input.ndim)
    dims = [input.wrap_dim(d) for d in named]
    if len(set(dims)) < len(dims):
        raise Decline("a dim is repeated")
    # If a ragged dim is 1 in only some examples the ranks differ, so this comparison must split.
    gone = [d for d in dims if input.ndim and branch(input.dims[d], operator.eq, 1)]
    x = to_fixed(input, gone)
    return wrap(
        x.run,
        x.packed.squeeze([x.physical(d) for d in gone]),
        [size for d, size in enumerate(x.dims) if d not in gone],
        tuple(a - sum(d < a for d in gone) for a in x.axes),
    )


@rule("expand broadcast_to", alias=Alias.VIEW)
def expand(input: Tensor, *sizes: Any, size: Any = None, implicit: bool = False) -> Tensor:
    dims = [as_size(d) for d in as_sequence(sizes, size)]
    shift = len(dims) - input.ndim
    for i, d in enumerate(dims):
        if type(d) is Size:
            d.require_at_least(0, "a size is negative")
        elif d == -1 and i >= shift:
            dims[i] = shape_of(input)[i - shift]
        elif d < 0:
            raise Decline("a size is negative")
    if type(input) is not BatchedNested:
        return layout.expand(input, dims) if any(map(is_batched, dims)) else input.expand(dims)
    fixed = [d for d in dims if type(d) is not Size]
    kept = not shift and all(dims[a] is input.dims[a] for a in input.axes)
    if kept and len(fixed) + len(input.axes) == len(dims):
        return wrap(input.run, input.packed.expand(-1, *fixed), dims, input.axes)
    return layout.expand(input, dims)


@rule("expand_as", alias=Alias.VIEW)
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    return expand(input, other.shape)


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
