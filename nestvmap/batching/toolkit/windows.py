"""What convolution, pooling and resampling share: each output reads a window of the last dims.

There are three ways to run such an op. If no spatial dim is ragged it is one plain call. Small
ragged examples gather all windows at once. Large ones, such as photographs, get a call each.

A tap is one input position that a window reads: a 3x3 window has 9 taps.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.arithmetic import product
from nestvmap.batching.grid import grid_of
from nestvmap.batching.layout import agree, reorder, to_fixed, to_ragged
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, constant_size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, map_operands, wrap
from nestvmap.batching.toolkit.checks import require_nonempty
from nestvmap.batching.toolkit.dims import shape_of
from nestvmap.batching.toolkit.gradients import may_be_differentiated
from nestvmap.batching.toolkit.per_example import is_large
from nestvmap.kernels.reference import at_least_float
from nestvmap.kernels.transfer import take
from nestvmap.nested import Partition

OUTSIDE = -(2**48)  # a tap in the padding: it stays negative whatever is added to it


def per_dim(value: Any, rank: int, least: int = 1) -> list[int]:
    """An argument such as `stride`, given once or for each spatial dim."""
    if type(value) is int and value >= least:
        return [value] * rank
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    values = values * rank if len(values) == 1 else values
    if len(values) != rank or any(type(v) is not int or v < least for v in values):
        raise Decline("a window's size, stride or padding is invalid or differs between examples")
    return values


def in_one_call(op: Callable[[Tensor], Any], x: BatchedNested, rank: int) -> Any:
    """Apply `op` to (N, C, *spatial), where the last `rank` dims of `x` are fixed."""
    packed, first = x.packed, x.ndim - rank - 1
    if first < 0 or first in x.axes:  # the channels join the batch
        lead = packed.shape[: packed.ndim - rank]
        out = op(packed.flatten(0, len(lead) - 1).unsqueeze(1))
        return map_operands(lambda t: x.like(t.squeeze(1).unflatten(0, lead)), out)
    lead = packed.shape[: -rank - 1]
    if len(lead) == 1:
        return map_operands(x.like, op(packed))
    return map_operands(
        lambda t: x.like(t.unflatten(0, lead)), op(packed.flatten(0, len(lead) - 1))
    )


def prefers_separate_calls(x: Tensor, sizes: Sequence[Any], taps: float) -> bool:
    """Whether a call for each example beats gathering `taps` inputs per place of `sizes`."""
    run = current()
    if not run.traced and run.count == 1:
        return True
    return is_large([*shape_of(x)[: -len(sizes)], *map(_as_ragged, sizes)], x.device, taps)


def reserve_output(dims: Sequence[Any], like: Tensor) -> None:
    """Call before making a result of this shape. If `like` is shared, it counts as the weights."""
    run = current()
    if run.budget:
        size = like.dtype.itemsize
        width = math.prod([n for n in dims if type(n) is not Size]) * size
        shared = 0 if type(like) is BatchedNested else like.numel() * size
        run.note_weights(shared)
        grid_of(run, [n for n in dims if type(n) is Size]).reserve(width, shared)


def _as_ragged(n: Any) -> Size:
    return n if type(n) is Size else constant_size(current(), n)


class Axis(NamedTuple):
    """One spatial dim. Each field is a column, with a row for each output place of each example."""

    place: Tensor
    n_in: Tensor
    n_out: Tensor


class Windows:
    """The windows over the last dims of `x` that make an output of spatial size `out`.

    `source` is (input rows, *the fixed leading dims), with a row for each spatial place. A shared
    `x` is stored once. A table has a row for each row of one `Axis`, and a column for each tap.
    """

    def __init__(self, x: Tensor, out: Sequence[Any]) -> None:
        self.run, self.device, self.out = current(), x.device, tuple(out)
        first = x.ndim - len(out)
        self.lead, spatial = shape_of(x)[:first], range(first, x.ndim)
        self.sizes = [_as_ragged(n) for n in shape_of(x)[first:]]
        self.outer: tuple[int, ...] = ()
        if type(x) is BatchedNested:
            self.outer = tuple(a for a in x.axes if a < first)
            for dim in spatial:
                x = to_ragged(x, dim)
            x = reorder(x, (*self.outer, *spatial))
            self.source = x.packed
            self.starts = x.grid.segments(len(self.outer), x.device).offsets(x.device)[:-1]
        else:
            self.source = x.flatten(first).movedim(-1, 0)
            self.starts = torch.zeros(self.run.count, dtype=torch.int64, device=x.device)
        self.grid = grid_of(self.run, [*(self.lead[a] for a in self.outer), *map(_as_ragged, out)])

    def inverse(self) -> Windows:
        """The indices for going the other way: windows over the output, one for each input."""
        other, depth = copy.copy(self), len(self.outer)
        other.sizes = list(self.grid.sizes[depth:])
        other.starts = self.grid.segments(depth, self.device).offsets(self.device)[:-1]
        other.grid = grid_of(self.run, [*self.grid.sizes[:depth], *self.sizes])
        return other

    def _column(self, n: Size, dim: int) -> Tensor:
        owners = self.grid.sizes[len(self.outer) + dim].partition.owners(self.device)
        return n.partition.on(self.device).index_select(0, owners).unsqueeze(1)

    def axis(self, dim: int) -> Axis:
        out = self.grid.sizes[len(self.outer) + dim]
        place = out.partition.positions(self.device).unsqueeze(1)
        return Axis(place, self._column(self.sizes[dim], dim), self._column(out, dim))

    def combine(
        self, op: Callable[..., Tensor], tables: Sequence[Tensor], start: Any = None
    ) -> Tensor:
        """(output rows, all taps): `op` over one tap from each dim's table, in row-major order."""

        def spread(table: Tensor, index: Tensor) -> Tensor:
            return table.gather(1, index.expand(table.shape[0], -1))

        # Transposed, so that the long dim is the innermost while tables broadcast.
        result = None if start is None else start.unsqueeze(0)
        for depth, table in enumerate((table.T for table in tables), len(self.outer)):
            grid = self.grid.outer(depth + 1)
            if depth:
                table = spread(table, grid.project((depth,), self.device))
            if result is not None:
                result = spread(result, grid.segments(depth, self.device).owners(self.device))
                table = op(result.unsqueeze(1), table).flatten(0, 1)
            result = table
        return table.T[None].contiguous()[0]  # torch copies a transposed matrix more slowly

    def rows(self, taps: Sequence[Tensor], start: Tensor | None) -> Tensor:
        """Tables of coordinates as rows, counted from each image's `start`."""
        if len(self.grid.sizes) == 1 and start is not None:
            return taps[0] + start.index_select(0, self.grid.owners(self.device)).unsqueeze(1)
        scaled = [
            (table * self._column(product(self.sizes[dim + 1 :]), dim)).where(table >= 0, OUTSIDE)
            for dim, table in enumerate(taps[:-1])
        ]
        return self.combine(torch.add, [*scaled, taps[-1]], start)

    def padded_rows(self, taps: Sequence[Tensor]) -> Tensor:
        """Rows of `source` after one row of padding, which is where taps that are `OUTSIDE` go."""
        return self.rows(taps, self.starts + 1).clamp_(min=0)

    def reserve(self, taps: int) -> None:
        """Call before gathering: each tap takes its values and an index."""
        if self.run.budget:
            self.grid.reserve(taps * (self.source.shape[1:].numel() * self.source.itemsize + 8))

    def gather(self, taps: Sequence[Tensor], padded: bool = False) -> Tensor:
        """(output rows, all taps, *the fixed leading dims). With `padded`, `OUTSIDE` reads zero."""
        self.reserve(math.prod(table.shape[1] for table in taps))
        return self.read(self.padded_rows(taps) if padded else self.rows(taps, self.starts), padded)

    def read(self, rows: Tensor, padded: bool) -> Tensor:
        """`gather`, from what `rows` or `padded_rows` gives."""
        # The backward pass adds up what overlapping windows read.
        source = at_least_float(self.source) if self.source.requires_grad else self.source
        if padded:
            source = torch.cat([source.new_zeros(1, *source.shape[1:]), source])
        values = source.contiguous().index_select(0, rows.flatten())
        return values.view(*rows.shape, *source.shape[1:]).to(self.source.dtype)

    def blend(self, taps: Sequence[Tensor], shares: Sequence[Tensor]) -> Tensor:
        """(output rows, *the fixed leading dims): the sum of the taps, weighted by their shares."""
        source, weights = at_least_float(self.source), self.combine(torch.mul, shares)
        if may_be_differentiated(source) or self.run.traced or not source.numel():
            weights = weights.view(*weights.shape, *[1] * (source.ndim - 1))
            return (at_least_float(self.gather(taps)) * weights).sum(1).to(self.source.dtype)
        # One pass, but this op has neither a second nor a forward derivative.
        rows, table = self.rows(taps, self.starts), source.reshape(source.shape[0], -1).contiguous()
        total = F.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)
        return total.view(rows.shape[0], *source.shape[1:]).to(self.source.dtype)

    def spans(self, firsts: Sequence[Tensor], counts: Sequence[Tensor]) -> Spans:
        """Windows whose widths vary: `counts` coordinates from `firsts`, both tables of one tap."""
        device, depth = self.device, len(self.outer)
        partition = Partition(self.combine(torch.mul, counts).squeeze(1))
        window, rest = partition.owners(device), partition.positions(device)
        example = self.grid.owners(device).index_select(0, window)
        flat, stride, entries, coordinates = torch.zeros_like(rest), torch.ones_like(rest), [], []
        for dim in reversed(range(len(firsts))):
            entry = self.grid.project((depth + dim,), device).index_select(0, window)
            count = take(counts[dim], entry)
            coordinate, rest = take(firsts[dim], entry) + rest % count, rest // count
            flat = flat + coordinate * stride
            stride = stride * take(self.sizes[dim].partition.on(device), example)
            entries.append(entry)
            coordinates.append(coordinate)
        image = self.grid.segments(depth, device).owners(device).index_select(0, window)
        values = at_least_float(self.source).index_select(
            0, self.starts.index_select(0, image) + flat
        )
        return Spans(values, partition, flat, entries[::-1], coordinates[::-1])

    def wrap(self, packed: Tensor, lead: Sequence[Any] | None = None) -> BatchedNested:
        """(output rows, *the fixed dims of `lead`) as a tensor of shape (*lead, *out)."""
        lead = self.lead if lead is None else lead
        spatial = range(len(lead), len(lead) + len(self.out))
        dims = (*lead, *self.grid.sizes[len(self.outer) :])
        out = wrap(self.run, agree(packed, self.grid), dims, (*self.outer, *spatial))
        return to_fixed(out, [d for d, n in zip(spatial, self.out) if type(n) is not Size][::-1])


class Spans(NamedTuple):
    """The elements of all windows, one window after another."""

    values: Tensor  # (elements, *the fixed leading dims), in at least float32
    partition: Partition  # into windows
    flat: Tensor  # each element's row-major index in its image
    entries: list[Tensor]  # for each dim, the element's row in that dim's tables
    coordinates: list[Tensor]  # for each dim, its coordinate


class Slide(NamedTuple):
    """A window that slides along one dim, which has `before` and `after` places of padding."""

    width: int
    stride: int
    dilation: int
    before: int
    after: int

    @staticmethod
    def all(rank: int, width: Any, stride: Any, dilation: Any, padding: Any) -> list[Slide]:
        pads = per_dim(padding, rank, least=0)
        return list(map(Slide, *(per_dim(v, rank) for v in (width, stride, dilation)), pads, pads))

    @property
    def reach(self) -> int:
        return self.dilation * (self.width - 1) + 1

    def count(self, n: Any, ceil_mode: bool = False) -> Any:
        """How many windows fit. With `ceil_mode` the last may overhang, if it starts within `n`."""
        slack = self.before + self.after - self.reach
        if ceil_mode:
            slack = min(slack + self.stride - 1, self.before - 1)
        n = n + (slack + self.stride) if slack + self.stride else n
        return n // self.stride if self.stride > 1 else n

    def taps(self, axis: Axis) -> Tensor:
        """The coordinates that each window reads, padding included."""
        first, device = -self.before, axis.place.device
        steps = torch.arange(first, first + self.reach, self.dilation, device=device)
        return steps.add(axis.place, alpha=self.stride)

    def padded_taps(self, axis: Axis) -> Tensor:
        taps = self.taps(axis)
        return taps.masked_fill_((taps < 0) | (taps >= axis.n_in), OUTSIDE)


def slide_over(x: Tensor, slides: Sequence[Slide], ceil_mode: bool = False) -> list[Any]:
    """The spatial size of the output, for `x` of shape ([N,] C, *spatial)."""
    dims, rank = shape_of(x), len(slides)
    if x.ndim - rank not in (1, 2):
        raise Decline("the input has the wrong number of dims")
    out = [slide.count(n, ceil_mode) for slide, n in zip(slides, dims[-rank:])]
    require_nonempty([*dims[-rank - 1 :], *out])
    return out


def patches(x: Tensor, slides: Sequence[Slide], out: Sequence[Any]) -> tuple[Windows, Tensor]:
    """Every window of `x` with zero padding, as `Windows.gather` gives them."""
    windows = Windows(x, out)
    padded = any(slide.before or slide.after for slide in slides)
    read = Slide.padded_taps if padded else Slide.taps
    windows.reserve(math.prod(slide.width for slide in slides))
    # A network applies the same window to the same sizes many times, so the last index is kept.
    run, sizes = windows.run, (windows.grid, *windows.sizes)
    key = (*map(id, sizes), type(x), x.device, torch.is_inference_mode_enabled(), *slides)
    known, rows, _ = run.cache.get("patches", (None, None, None))
    if known != key:
        taps = [read(slide, windows.axis(dim)) for dim, slide in enumerate(slides)]
        rows = windows.padded_rows(taps) if padded else windows.rows(taps, windows.starts)
        if not run.traced and not _torch.functorch_active():
            run.cache["patches"] = key, rows, sizes  # the sizes must live as long as their ids
    return windows, windows.read(rows, padded)
