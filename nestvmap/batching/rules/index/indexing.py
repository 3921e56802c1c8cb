"""`x[index]` and `x[index] = value`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.layout import Frame, as_size, batched, expand
from nestvmap.batching.memory.ownership import Patch, numbered, patched, takes_patch
from nestvmap.batching.plan import planned, view
from nestvmap.batching.registry import Alias, rule
from nestvmap.batching.rules.elementwise.pointwise import masked_fill
from nestvmap.batching.rules.index.masks import coordinates, masked_select
from nestvmap.batching.rules.shape.slicing import cropped, section, select, slice_range, sliced
from nestvmap.batching.rules.shape.views import squeeze
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, same
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, dense, packed_of, wrap
from nestvmap.batching.toolkit.checks import common_size
from nestvmap.batching.toolkit.creation import reserve_copy
from nestvmap.batching.toolkit.crops import read_separately, write_separately
from nestvmap.batching.toolkit.dims import shape_of
from nestvmap.batching.toolkit.dtypes import MASKS, is_inexact
from nestvmap.batching.toolkit.gathers import in_range, take, take_along
from nestvmap.batching.toolkit.literals import as_scalar, from_lists, require_fits
from nestvmap.batching.toolkit.per_example import has_large_examples, has_many_rows
from nestvmap.kernels.reference import as_column

ALL = slice(None)
STATIC = (int, type(None))
BASIC = frozenset((*STATIC, slice, type(...)))
VIEW = Alias.VIEW  # looking a member up on an enum is slow
Steps = list[tuple[int, Any]]  # parts of an index, each with its dim


def _items(index: Any) -> Sequence[Any]:
    if isinstance(index, tuple):
        return index
    short = type(index) is list and len(index) < 32  # torch may read such a list as a tuple
    if short and any(
        i is None or i is ... or type(i) is slice or hasattr(i, "__len__") for i in index
    ):
        return index
    return (index,)


def _is_basic(item: Any) -> bool:
    if isinstance(item, Tensor):
        return not item.ndim and item.dtype not in MASKS
    return not isinstance(item, (bool, list, tuple, range)) and not getattr(item, "ndim", 0)


def _aliasing(x: Tensor, index: Any) -> Alias:
    for item in _items(index):
        if type(item) not in BASIC and not _is_basic(item):
            return Alias.FRESH
    return VIEW


def _parse(x: Tensor, index: Any) -> list[Any]:
    """The parts of an index as None, ints, sizes, slices and tensors, with `...` written out."""
    items: list[Any] = []
    used, gap = 0, None
    for item in _items(index):
        if item is None:
            items.append(None)
        elif item is ...:
            if gap is not None:
                raise Decline("the index has several ellipses")
            gap = len(items)
        elif type(item) in (int, slice):
            items.append(item)
            used += 1
        else:
            if not isinstance(item, Tensor):
                item = as_size(item) if _is_basic(item) else _index_tensor(item, x.device)
            is_mask = isinstance(item, Tensor) and item.dtype in MASKS
            if is_mask and not item.ndim:  # adds a dim, and keeps it or empties it
                items += [None, item]
            else:
                items.append(item)
                used += item.ndim if is_mask else 1
    if used > x.ndim:
        raise Decline("there are too many indices")
    if gap is not None:
        items[gap:gap] = [ALL] * (x.ndim - used)
    return items


def _index_tensor(item: Any, device: torch.device) -> Tensor:
    index = from_lists(item, None, device)
    return index if index.dtype in MASKS else index.long()


def _divide(x: Tensor, items: list[Any]) -> tuple[list[Any], list[Any], dict[int, int], Steps]:
    """Split an index into a key for the fixed dims, and the steps that remain after it.

    Also returns the dims after the key, with None for the fixed ones, and where the ragged went.
    """
    dims = shape_of(x)
    key: list[Any] = []
    after: list[Any] = []
    moved: dict[int, int] = {}
    steps: Steps = []
    d = 0
    for item in items:
        kind, span = type(item), 1
        if item is None:
            key.append(None)
            after.append(None)
            continue
        if kind not in BASIC and isinstance(item, Tensor) and item.dtype in MASKS:
            span = item.ndim
        if not span:
            steps.append((len(after) - 1, item[None]))
            continue
        static = kind is int or (
            kind is slice
            and type(item.start) in STATIC
            and type(item.stop) in STATIC
            and type(item.step) in STATIC
        )
        if static and type(dims[d]) is not Size:
            key.append(item)
            after += [None] * (kind is slice)
            d += 1
            continue
        if not (static and item == ALL):
            steps.append((len(after), item))
        for size in dims[d : d + span]:
            if type(size) is Size:
                moved[d] = len(after)
            else:
                key.append(ALL)
            after.append(size if type(size) is Size else None)
            d += 1
    for k in range(d, len(dims)):
        moved[k] = len(after)
        after.append(dims[k] if type(dims[k]) is Size else None)
    return key, after, moved, steps


@planned
def _at_key(x: BatchedNested, key: list[Any], after: list[Any], moved: dict[int, int]) -> Any:
    read = operator.getitem if key.count(ALL) < len(key) else None
    return view(x, after, tuple([moved[a] for a in x.axes]), read, (ALL, *key))


def _one_row(x: BatchedNested, axes: Sequence[int], steps: Steps) -> Tensor | None:
    """Each example's row, if the steps are just an int for each ragged dim, now at `axes`."""
    at = dict(steps)
    if x.run.traced or len(steps) != len(axes) or any(type(at.get(a)) is not int for a in axes):
        return None
    row: Any = 0
    for n, a in zip(x.grid.sizes, axes):
        n.require_at_least(at[a] + 1 if at[a] >= 0 else -at[a], "an index is out of range")
        lengths = n.partition.on(x.device)
        row = lengths * (row + (at[a] < 0)) + at[a] if a != axes[0] or at[a] < 0 else at[a]
    return x.grid.offsets(x.device)[:-1] + row


@planned
def _read(x: Tensor, items: list[Any]) -> Any:
    key, after, moved, steps = _divide(x, items)
    if type(x) is BatchedNested and not steps:
        return _at_key.decide(x, key, after, moved)
    if key.count(ALL) < len(key):
        x = _at_key(x, key, after, moved) if type(x) is BatchedNested else x[tuple(key)]
    if not steps:
        return x
    if type(x) is BatchedNested and (rows := _one_row(x, x.axes, steps)) is not None:
        return dense(x.run, x.packed.index_select(0, rows))
    advanced: dict[int, Tensor] = {}
    ranges: dict[int, Any] = {}
    gone = 0
    for dim, item in steps:
        if type(item) is slice:
            n = shape_of(x)[dim - gone]
            ranges[dim - gone] = slice_range(n, item.start, item.stop, item.step)
        elif isinstance(item, Tensor) and item.ndim:
            advanced[dim - gone] = item
        else:
            if isinstance(item, Tensor) and is_inexact(item.dtype):
                raise Decline("an index is not an integer tensor")
            if isinstance(item, Tensor) and current().traced:
                item = batched(item)
            x = select(x, dim - gone, item)
            gone += 1
    if len(ranges) > 1:
        x = cropped(x, ranges)
    elif ranges:
        ((dim, numbers),) = ranges.items()
        x = section(x, dim, *numbers)
    return _advanced(x, advanced) if advanced else x


def _advanced(x: Tensor, given: dict[int, Tensor]) -> Tensor:
    dims, indices = shape_of(x), {}
    for dim, index in given.items():
        if index.dtype not in MASKS:
            indices[dim] = in_range(index, dims[dim])
            continue
        for have, want in zip(shape_of(index), dims[dim:]):
            common_size(have, want)
        whole = index.ndim == x.ndim > 1 and (index.dtype, index.device) == (torch.bool, x.device)
        if whole and type(index) is BatchedNested:
            return masked_select(x, index)
        if type(index) is BatchedNested or current().traced:
            found: Any = coordinates(batched(index))
        else:
            found = index.nonzero(as_tuple=True)
        indices.update(enumerate(found, dim))
    if len(indices) == 1:
        return take_along(x, *indices.popitem())
    adjacent = max(indices) - min(indices) + 1 == len(indices)
    return take(x, indices, min(indices) if adjacent else 0)


@rule("Tensor.__getitem__", alias=_aliasing)
@planned
def getitem(x: Any, index: Any) -> Any:
    if type(index) is int and x.ndim:
        return select.decide(x, 0, index)
    if type(index) is slice and 0 in getattr(x, "axes", ()) and not _is_all(index):
        return sliced(x, 0, index.start, index.stop, index.step)
    items = _parse(x, index)
    large = _divide(x, items)[3] and has_large_examples(x)
    if large and (out := read_separately(x, index)) is not None:
        return out
    return _read.decide(x, items)


@rule("Tensor.__setitem__")
def setitem(x: BatchedNested, index: Any, value: Any) -> BatchedNested | Patch:
    images = [t for t in (x, value) if type(t) is BatchedNested and len(t.axes) > 1]
    large = has_large_examples(x) or any(has_many_rows(t.dims, t.device) for t in images)
    if large and (out := write_separately(x, index, value)) is not None:
        return out
    items = _parse(x, index)
    if not isinstance(value, Tensor):
        if not isinstance(value, (int, float, complex)):  # torch takes only some of NumPy's
            torch.empty((), dtype=x.dtype, device="cpu")[()] = value
        value = as_scalar(value, x.dtype, x.device)
    if not value.ndim and (mask := _lone_mask(x, items)) is not None:
        require_fits(packed_of(value), x.dtype)
        return masked_fill(x, mask, value.to(x.device, x.dtype))
    if value.dtype != x.dtype and not all(map(_is_basic, items)):
        raise Decline("the dtypes differ")
    key, after, moved, steps = _divide(x, items)
    where = (ALL, *key)
    rows = _one_row(x, [moved[a] for a in x.axes], steps) if steps and takes_patch(x) else None
    if rows is not None:
        shape = x.packed[where].shape[1:]
        row = Frame(x.run, shape).fill(_trimmed(value, len(shape))).to(x.device, x.dtype)
        return Patch(lambda buffer: buffer[where].index_copy_(0, rows, row))
    if steps:
        return _write(x, items, value, accumulate=False)
    part = _at_key(x, key, after, moved)
    values = Frame(x.run, part.dims, part.axes).place(_trimmed(value, part.ndim))
    values = values.expand(part.packed.shape)
    return patched(x, Patch(lambda buffer: buffer[where].copy_(values)))


def _lone_mask(x: BatchedNested, items: list[Any]) -> Tensor | None:
    """If the index is one mask and nothing else, the mask with dims that broadcast to x's."""
    others = [k for k, item in enumerate(items) if not _is_all(item)]
    mask = items[others[0]] if len(others) == 1 else None
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        return None
    dims = x.dims[others[0] :]
    for have, want in zip(shape_of(mask), dims):
        common_size(have, want)
    mask = _read(mask, [ALL] * mask.ndim + [None] * (len(dims) - mask.ndim))
    return mask if mask.device == x.device else mask.to(x.device)


def _is_all(item: Any) -> bool:
    return type(item) is slice and item.start is None and item.stop is None and item.step is None


def _trimmed(value: Tensor, rank: int) -> Tensor:
    """`value` without the extra leading dims of size 1 that an assignment allows."""
    extra = list(range(value.ndim - rank))
    if not all(same(shape_of(value)[d], 1) for d in extra):
        raise Decline("the value has too many dims")
    if not extra:
        return value
    return squeeze(value, extra) if type(value) is BatchedNested else value.squeeze(extra)


def _write(x: BatchedNested, items: list[Any], value: Tensor, accumulate: bool) -> Any:
    used = sum(
        i.ndim if isinstance(i, Tensor) and i.dtype in MASKS else i is not None for i in items
    )
    return overwrite(x, lambda t: _read(t, items), value, used, accumulate=accumulate)


def overwrite(
    x: BatchedNested,
    read: Callable[[Tensor], Tensor],
    value: Tensor,
    depth: int,
    accumulate: bool = False,
    exact: bool = False,
) -> Any:
    """A copy of `x`, or a patch, with `value` written at the places that `read` selects.

    `read` indexes only the first `depth` dims. It is applied to a tensor that numbers the places in
    those dims, so its result says where each value goes. The value broadcasts unless `exact`.
    """
    reserve_copy(x)
    lead = max([depth, *(a + 1 for a in x.axes)])
    block = x.dims[lead:]
    shape = x.packed.shape[: x.packed.ndim - len(block)]
    count = math.prod(shape)
    numbers = wrap(x.run, numbered(x.run, count, x.device).view(shape), x.dims[:lead], x.axes)
    places = batched(read(numbers))
    dims = (*places.dims, *block)
    for have, want in zip(shape_of(value), dims, strict=True) if exact else ():
        common_size(have, want)
    values = expand(_trimmed(value, len(dims)), dims, places.axes).packed.to(x.device, x.dtype)
    rows = places.packed.flatten()
    values = values.reshape(rows.shape[0], *block)
    # Of repeated places `scatter` writes the last on the CPU, as one example's small call does.
    where = as_column(rows, values.ndim).expand(values.shape)
    if takes_patch(x):
        put_ = Tensor.scatter_add_ if accumulate else Tensor.scatter_
        return Patch(lambda to: put_(to.view(count, *block), 0, where, values), contiguous=True)
    put = torch.scatter_add if accumulate else torch.scatter
    return x.like(put(x.packed.reshape(count, *block), 0, where, values).reshape(x.packed.shape))


@rule("index_put")
def index_put(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> BatchedNested:
    if values.dtype != input.dtype or not indices:
        raise Decline("the dtypes differ, or there is no index")
    x = batched(input)
    items = _parse(x, tuple(ALL if i is None else i for i in indices))
    return _write(x, items, values, accumulate)
