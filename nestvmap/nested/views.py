"""Views that change the shape of every example, and the marker that stands for a ragged size."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nestvmap.errors import RaggedShapeError
from nestvmap.nested import layout
from nestvmap.nested.layout import Axes, Parts
from nestvmap.nested.partition import Partition


class RaggedDim:
    """What `Jagged.shape` holds for a ragged dim. Two are equal if their lengths are."""

    def __init__(self, partition: Partition, dim: int) -> None:
        self._partition, self._dim = partition, dim

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RaggedDim) and self._partition.equals(other._partition)

    def __hash__(self) -> int:
        return hash(self._partition.count)

    def __repr__(self) -> str:
        return f"j{self._dim}"


Shape = tuple[int | RaggedDim, ...]


def shape_of(parts: Parts) -> Shape:
    packed, dims, axes, rows = parts
    stored = [*[RaggedDim(layout.ragged(dims, d), d + 1) for d in axes], *packed.shape[1:]]
    return rows.count, *[stored[i] for i in layout.logical_order(len(dims), axes)]  # type: ignore[return-value]


def transpose(parts: Parts, a: int, b: int) -> Parts:
    """Swaps two dims of each example."""
    packed, dims, axes, rows = parts
    source = [b if d == a else a if d == b else d for d in range(len(dims))]
    new_axes = tuple([source[d] for d in axes])
    fixed = layout.fixed_axes(len(dims), axes)
    order = [1 + fixed.index(source[d]) for d in layout.fixed_axes(len(dims), new_axes)]
    return packed.permute(0, *order), tuple([dims[d] for d in source]), new_axes, rows


def narrow(parts: Parts, axis: int, start: int, length: int) -> Parts:
    """Narrows a fixed dim of each example."""
    packed, dims, axes, rows = parts
    if axis in axes:
        raise RaggedShapeError(
            f"Dim {axis + 1} is ragged, so narrowing it is not a view of the values. "
            "Slice each example with nestvmap.vmap."
        )
    packed = packed.narrow(1 + layout.fixed_axes(len(dims), axes).index(axis), start, length)
    return (
        packed,
        layout.with_fixed([layout.ragged(dims, d) for d in axes], axes, packed.shape[1:]),
        axes,
        rows,
    )


def view(parts: Parts, shape: Sequence[int | RaggedDim]) -> Parts:
    """Splits and merges fixed dims. None may cross a ragged dim, which would reorder elements."""
    packed, dims, axes, rows = parts
    if not shape or isinstance(shape[0], RaggedDim) or (shape[0] != -1 and shape[0] != rows.count):
        raise _cannot_view(parts, shape, f"Dim 0 is the batch: give {rows.count} or -1.")
    old_axes = tuple(sorted(axes))
    wanted = [math.prod(run) for run in _runs(shape_of(parts)[1:], old_axes)]
    sizes = list(shape[1:])
    for places in _ragged_places(sizes, len(axes)):
        runs = [_fill(run, numel) for run, numel in zip(_runs(sizes, places), wanted)]
        if any(run is None for run in runs):
            continue
        for old, new in zip(old_axes, places):
            given, partition = sizes[new], layout.ragged(dims, old)
            if isinstance(given, RaggedDim) and not given._partition.equals(partition):
                raise _cannot_view(
                    parts,
                    shape,
                    f"Dim {new + 1} asks for lengths {given._partition.preview()}, "
                    f"but the batch has {partition.preview()} there.",
                )
        fixed = [n for run in runs for n in run]  # type: ignore[union-attr]
        new_axes = tuple([places[old_axes.index(d)] for d in axes])
        packed = packed.view(packed.shape[0], *fixed)
        partitions = [layout.ragged(dims, d) for d in axes]
        return packed, layout.with_fixed(partitions, new_axes, packed.shape[1:]), new_axes, rows
    raise _cannot_view(
        parts,
        shape,
        "Each ragged dim must stay, as its marker or -1, and the fixed dims on each side of it "
        "must keep their product. Other reshapes go through nestvmap.vmap.",
    )


def _ragged_places(sizes: Sequence[int | RaggedDim], count: int) -> list[Axes]:
    """The ways to find `count` ragged dims in `sizes`, leaving at most one -1 for a fixed dim."""
    open_ = [d for d, n in enumerate(sizes) if isinstance(n, RaggedDim) or n == -1]
    if len(open_) != count + 1:
        return [tuple(open_)] if len(open_) == count else []
    inferred = [d for d in open_[::-1] if not isinstance(sizes[d], RaggedDim)]
    return [tuple([d for d in open_ if d != skipped]) for skipped in inferred]


def _runs(sizes: Sequence[int | RaggedDim], places: Axes) -> list[list[int]]:
    """The fixed sizes before, between and after the ragged dims."""
    edges = [-1, *places, len(sizes)]
    return [list(sizes[a + 1 : b]) for a, b in zip(edges, edges[1:])]  # type: ignore[arg-type]  # noqa: RUF007


def _fill(run: list[int], numel: int) -> list[int] | None:
    """`run` with its -1 worked out, if it can hold exactly `numel` elements."""
    known = math.prod([n for n in run if n != -1])
    if any(n < -1 for n in run):
        return None
    if all(n != -1 for n in run):
        return run if known == numel else None
    if known == 0 or numel % known != 0:
        return None
    return [numel // known if n == -1 else n for n in run]


def _cannot_view(parts: Parts, shape: Sequence[int | RaggedDim], why: str) -> RaggedShapeError:
    return RaggedShapeError(
        f"Cannot view a batch of shape {shape_of(parts)} as {tuple(shape)}. {why}"
    )
