"""How one packed buffer holds the examples, and how to move between two such arrangements.

A batch is four parts, for which these hold:

    dims[d] is a Partition if d in axes else an int   # one example's shape
    rows.lengths == prod(dims[d].lengths for d in axes)
    packed.shape == (rows.total, *(dims[d] for d in range(len(dims)) if d not in axes))

Within an example the rows run over `axes` in row-major order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.nested.partition import Partition, as_count

Dims = tuple[int | Partition, ...]
Axes = tuple[int, ...]
Parts = tuple[Tensor, Dims, Axes, Partition]


def ragged(dims: Dims, axis: int) -> Partition:
    """`dims[axis]`, which is known to be ragged."""
    return dims[axis]  # type: ignore[return-value]


def concrete(dim: int, rank: int) -> int:
    """`dim` as a constant. With dynamic=True torch 2.11 has a symbol, for which `in` is wrong."""
    if torch.compiler.is_dynamo_compiling():
        for d in range(rank):
            if d == dim:
                return d
    return dim


def fixed_axes(rank: int, axes: Axes) -> list[int]:
    return [d for d in range(rank) if d not in axes]


def logical_order(rank: int, axes: Axes) -> list[int]:
    """The permutation that takes (*ragged dims, *fixed dims) to one example's own order."""
    stored = [*axes, *fixed_axes(rank, axes)]
    return [stored.index(d) for d in range(rank)]


def assemble(packed: Tensor, partitions: list[Partition], axes: Axes) -> Parts:
    """The parts of a batch whose ragged dims `axes` have these partitions."""
    dims = with_fixed(partitions, axes, packed.shape[1:])
    return packed, dims, axes, product(dims, axes, packed.shape[0])


def with_fixed(partitions: list[Partition], axes: Axes, fixed: Sequence[int]) -> Dims:
    stored: list[int | Partition] = [*partitions, *fixed]
    return tuple([stored[i] for i in logical_order(len(stored), axes)])


def take_rows(packed: Tensor, first: int, count: int) -> Tensor:
    """A view of rows that are known to exist."""
    if not torch.compiler.is_dynamo_compiling():
        return packed.narrow(0, first, count)
    # Inductor clamps the ends of a slice, and then cannot reason about its size.
    rest = packed.shape[0] - first - count
    _torch.check(rest >= 0)
    return packed.split_with_sizes([first, count, rest])[1]


def product(dims: Dims, axes: Axes, total: int | None = None) -> Partition:
    """The rows of a batch with these ragged dims."""
    first = ragged(dims, axes[0])
    if len(axes) == 1:
        return first
    with _torch.lasting():
        lengths = first.lengths
        for d in axes[1:]:
            lengths = lengths * ragged(dims, d).on(lengths.device)
    return Partition(lengths, total)


def map_partitions(
    dims: Dims, rows: Partition, change: Callable[[Partition], Partition]
) -> tuple[Dims, Partition]:
    """Applies `change` once to each partition, so dims that share one still do."""
    done = [(rows, change(rows))]

    def once(old: Partition) -> Partition:
        for seen, new in done:
            if seen is old:
                return new
        done.append((old, change(old)))
        return done[-1][1]

    return tuple([once(n) if isinstance(n, Partition) else n for n in dims]), done[0][1]


def coordinates(dims: Dims, axes: Axes, rows: Partition, device: torch.device) -> list[Tensor]:
    """For each of `axes`, every row's index along that dim of its example."""
    rest, found = rows.positions(device), []
    for d in axes[:0:-1]:
        size = ragged(dims, d).on(device).index_select(0, rows.owners(device))
        found.append(rest % size)
        rest = rest // size
    return [rest, *found[::-1]]


def rearrange(parts: Parts, new_axes: Axes) -> Parts:
    """The same examples, packed over `new_axes`: the ragged dims in any order, and any others."""
    packed, dims, axes, rows = parts
    if new_axes == axes:
        return parts
    new_dims = list(dims)
    added = [d for d in new_axes if d not in axes]
    with _torch.lasting():
        for d in added:
            new_dims[d] = Partition(torch.full_like(rows.lengths, dims[d]))  # type: ignore[arg-type]
    dims, device = tuple(new_dims), packed.device
    new_rows = product(dims, new_axes)
    owners = new_rows.owners(device)
    at = dict(zip(new_axes, coordinates(dims, new_axes, new_rows, device)))
    row = at[axes[0]]
    for d in axes[1:]:
        row = row * ragged(dims, d).on(device)[owners] + at[d]
    fixed = fixed_axes(len(dims), axes)
    packed = packed.movedim([1 + fixed.index(d) for d in added], list(range(1, 1 + len(added))))
    index = (rows.offsets(device)[owners] + row, *(at[d] for d in added))
    return packed[index], dims, new_axes, new_rows


def example(parts: Parts, index: int) -> Tensor:
    """One example as a view, in constant time."""
    packed, dims, axes, rows = parts
    piece = take_rows(packed, *rows.span(index))
    if len(axes) == 1:
        return piece.movedim(0, axes[0]) if axes[0] else piece
    sizes = [as_count(ragged(dims, d).host[index]) for d in axes]
    return piece.unflatten(0, sizes).permute(logical_order(len(dims), axes))


def unbind(parts: Parts) -> tuple[Tensor, ...]:
    """Every example as a view. One split makes them, so backward is one concatenation."""
    packed, dims, axes, rows = parts
    if len(axes) == 1:
        return tuple(packed.movedim(0, axes[0]).split_with_sizes(rows.tolist(), axes[0]))
    fixed, order = packed.shape[1:], logical_order(len(dims), axes)
    sizes = zip(*[ragged(dims, d).tolist() for d in axes])
    pieces = [x.view(*n, *fixed) for x, n in zip(packed.split_with_sizes(rows.tolist()), sizes)]
    return tuple(pieces if order == sorted(order) else [x.permute(order) for x in pieces])
