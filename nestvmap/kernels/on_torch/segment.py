"""Segment ops: index ops over many short segments, and direct calls over a few long ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from nestvmap.kernels import reference
from nestvmap.kernels.on_torch.buckets import (
    buckets,
    calls_pay,
    copy_rows,
    lengths_in,
    segments,
    select_rows,
)
from nestvmap.kernels.reference import as_column, at_least_float, locate, owners
from nestvmap.kernels.thresholds import CPU
from nestvmap.kernels.transfer import known_lengths

__all__ = [
    "from_padded",
    "segment_arg_extreme",
    "segment_broadcast",
    "segment_cumsum",
    "segment_extreme",
    "segment_logsumexp",
    "segment_softmax",
    "segment_sum",
    "segment_variance",
    "to_padded",
]

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# `embedding_bag` adds in sequence. Past _LONG rows it adds runs of _RUN, and float64 adds those.
_LONG, _RUN = 512, 32
_SMALL = 1 << 12  # elements; `segment_reduce` is quick to start and slow to run


def add_rows(
    rows: Tensor, offsets: Tensor, weights: Tensor | None = None, index: Tensor | None = None
) -> Tensor:
    """float32 (T, C) -> (B, C): each segment's sum of `weights * rows[index]`."""
    if index is None:
        index = torch.arange(rows.shape[0], device=rows.device)
    total, starts, runs = index.shape[0], offsets[:-1], None
    if total > _LONG and int((lengths := offsets.diff()).max()) > _LONG:
        runs = torch.constant_pad_nd(((lengths + (_RUN - 1)) // _RUN).cumsum(0), (1, 0))
        owner, position = locate(runs, int(runs[-1]))
        starts = offsets[owner] + position * _RUN
    if weights is not None:
        weights = weights.detach().contiguous()
    sums = torch.embedding_bag(rows.detach().contiguous(), index, starts, False, 0, False, weights)
    return sums[0] if runs is None else reference.segment_sum(sums[0], runs, False)


def _is_small(values: Tensor) -> bool:
    return values.numel() <= _SMALL and values.shape[0] <= _LONG


def _add_up_in_runs(values: Tensor, offsets: Tensor) -> Tensor:
    """For a device, where float64 is slow or absent. Long segments add runs, then those sums."""
    count, lengths = offsets.shape[0] - 1, known_lengths(offsets)
    longest = values.shape[0] if lengths is None else int(lengths.max())
    while longest > _LONG:
        rows = torch.arange(total := values.shape[0], device=values.device)
        runs = values.new_zeros(total // _RUN + count, *values.shape[1:])
        values = runs.index_add_(0, rows // _RUN + owners(offsets, total), values)
        offsets = offsets // _RUN + torch.arange(count + 1, device=values.device)
        longest = longest // _RUN + 2
    out = values.new_zeros(count, *values.shape[1:])
    return out.index_add_(0, owners(offsets, values.shape[0]), values)


def _add_up(values: Tensor, offsets: Tensor) -> Tensor:
    if not values.is_cpu:
        return _add_up_in_runs(values, offsets)
    if _is_small(values):
        return torch.segment_reduce(values, "sum", offsets=offsets, unsafe=True)
    return add_rows(values.reshape(values.shape[0], -1), offsets).view(-1, *values.shape[1:])


def _singly(values: Tensor, offsets: Tensor) -> bool:
    return calls_pay(offsets, values.numel(), CPU.segment_elements)


def _takes(values: Tensor) -> bool:
    return values.dtype in FLOATS


def segment_sum(values: Tensor, offsets: Tensor, mean: bool) -> Any:
    if values.dtype == torch.float32 and values.is_cpu and _is_small(values):
        return torch.segment_reduce(values, "mean" if mean else "sum", offsets=offsets, unsafe=True)
    if values.dtype == torch.int64 and values.ndim == 1 and values.is_cpu and not mean:
        # Exact, even where the running sum wraps round.
        return torch.constant_pad_nd(values.cumsum(0), (1, 0)).index_select(0, offsets).diff()
    if values.dtype != torch.float32 and values.dtype != torch.bool and _singly(values, offsets):
        op = torch.mean if mean else torch.sum
        return torch.stack([op(part, 0, dtype=values.dtype) for part in segments(values, offsets)])
    if not _takes(values):
        return NotImplemented
    total = _add_up(values.float(), offsets)
    return (total.div_(as_column(offsets.diff(), total.ndim)) if mean else total).to(values.dtype)


def segment_variance(values: Tensor, offsets: Tensor, correction: float, root: bool) -> Any:
    if not values.is_cpu:  # torch's own op adds in float32 there
        add_up = segment_sum if _takes(values) else reference.segment_sum
        return reference.segment_variance(values, offsets, correction, root, at_least_float, add_up)
    if min(lengths_in(offsets)) <= max(correction, 0) or not _singly(values, offsets):
        return NotImplemented
    op, parts = torch.std if root else torch.var, segments(values, offsets)
    out = torch.stack([op(part, 0, correction=correction) for part in parts])
    return out, torch.stack([part.mean(0) for part in parts])


def segment_logsumexp(values: Tensor, offsets: Tensor) -> Any:
    if not _takes(values):
        return NotImplemented
    if not _is_small(values) and _singly(values, offsets):
        parts = segments(values.float(), offsets)
        return torch.stack([part.logsumexp(0) for part in parts]).to(values.dtype)
    wide, owner = values.float(), owners(offsets, values.shape[0])
    top = segment_extreme(wide, offsets, True).nan_to_num_(0.0, 0.0, 0.0)
    weights = select_rows(-top, owner).add_(wide).exp_()
    return _add_up(weights, offsets).log_().add_(top).to(values.dtype)


def segment_softmax(values: Tensor, offsets: Tensor, log: bool) -> Any:
    if values.is_floating_point() and _singly(values, offsets):
        op = torch.log_softmax if log else torch.softmax
        return torch.cat([op(part, 0) for part in segments(values, offsets)])
    if not _takes(values):
        return NotImplemented
    wide, owner = values.float(), owners(offsets, values.shape[0])
    shifted = select_rows(-segment_extreme(wide, offsets, True), owner).add_(wide)
    if log:
        return shifted.sub_(select_rows(_add_up(shifted.exp(), offsets).log_(), owner)).to(
            values.dtype
        )
    weights = shifted.exp_()
    return weights.div_(select_rows(_add_up(weights, offsets), owner)).to(values.dtype)


def _nonempty(values: Tensor, offsets: Tensor) -> list[Tensor]:
    """The segments, with a row of zeros for an empty one."""
    parts = segments(values, offsets)
    return [part if part.shape[0] else part.new_zeros(1, *part.shape[1:]) for part in parts]


def segment_extreme(values: Tensor, offsets: Tensor, largest: bool) -> Any:
    if not values.is_cpu:
        return reference.segment_extreme(values, offsets, largest)
    how = "max" if largest else "min"
    if values.is_floating_point() and _is_small(values):
        return torch.segment_reduce(values, how, offsets=offsets, unsafe=True)
    count, rows = offsets.shape[0] - 1, values.reshape(len(values), -1)
    if _singly(values, offsets):
        out = torch.stack([getattr(part, f"a{how}")(0) for part in _nonempty(rows, offsets)])
    elif rows.shape[1] == 1 and rows.is_floating_point():
        out = torch.segment_reduce(rows[:, 0], how, offsets=offsets, unsafe=True)
    else:
        index = owners(offsets, len(rows))[:, None].expand_as(rows)
        out = rows.new_zeros(count, rows.shape[1])
        out.scatter_reduce_(0, index, rows, f"a{how}", include_self=False)
    return out.view(count, *values.shape[1:])


def segment_arg_extreme(values: Tensor, offsets: Tensor, largest: bool) -> Any:
    if not values.is_cpu:
        return NotImplemented
    if _singly(values, offsets):
        found = [part.max(0) if largest else part.min(0) for part in _nonempty(values, offsets)]
        return tuple(map(torch.stack, zip(*found)))
    shape, width = (offsets.shape[0] - 1, *values.shape[1:]), values[0].numel()
    out, index = values.new_zeros(shape), offsets.new_zeros(shape)
    for bucket in buckets(lambda n: n * width, offsets):
        rows = bucket.rows()
        dense = rows.take(values)
        if rows.padding is not None:  # a repeat of the first row never wins
            padding = rows.padding.view(*rows.shape, *[1] * (values.ndim - 1))
            dense = torch.where(padding, dense[:, :1], dense)
        best, where = dense.max(1) if largest else dense.min(1)
        out.index_copy_(0, bucket.members, best)
        index.index_copy_(0, bucket.members, where)
    return out, index


def segment_cumsum(values: Tensor, offsets: Tensor, reverse: bool) -> Any:
    if values.dtype == torch.bool:
        return NotImplemented
    if _singly(values, offsets):
        parts = segments(at_least_float(values), offsets)
        sums = [x.flip(0).cumsum(0).flip(0) if reverse else x.cumsum(0) for x in parts]
        return torch.cat(sums).to(values.dtype)
    out, width = values.new_empty(values.shape[0] + 1, *values.shape[1:]), values[0].numel()
    for bucket in buckets(lambda n: n * width, offsets):
        rows = bucket.rows()
        dense = at_least_float(rows.take(values))
        rows.put(out, dense.flip(1).cumsum(1).flip(1) if reverse else dense.cumsum(1))
    return out[:-1]


def segment_broadcast(values: Tensor, offsets: Tensor, total: int) -> Tensor:
    return select_rows(values, owners(offsets, total))


def _slots(offsets: Tensor, total: int, length: int) -> Tensor | None:
    """Each row's place in the flattened padded batch, unless some do not fit."""
    if not offsets.is_cpu or int((lengths := offsets.diff()).max()) > length:
        return None
    shift = torch.arange(lengths.shape[0], device="cpu") * length - offsets[:-1]
    return shift.index_select(0, owners(offsets, total)).add_(torch.arange(total, device="cpu"))


def to_padded(values: Tensor, offsets: Tensor, length: int, fill: Number) -> Any:
    if (slots := _slots(offsets, values.shape[0], length)) is None:
        return NotImplemented
    out = values.new_full((offsets.shape[0] - 1, length, *values.shape[1:]), fill)
    copy_rows(out.flatten(0, 1), slots, values)
    return out


def from_padded(padded: Tensor, offsets: Tensor, total: int) -> Any:
    if (slots := _slots(offsets, total, padded.shape[1])) is None:
        return NotImplemented
    if padded.stride(0) != padded.shape[1] * padded.stride(1):  # flattening would copy the padding
        return padded[locate(offsets, total)]
    return select_rows(padded.flatten(0, 1), slots)
