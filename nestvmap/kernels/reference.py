"""The definition of every kernel, in plain PyTorch that any transform can differentiate.

These run when forward mode is active and wherever no faster form applies. They accumulate one
precision above the input, and select with `where` or an index, never by multiplying with a mask,
so that nothing of one example reaches another.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.types import Number


def owners(offsets: Tensor, total: int) -> Tensor:
    """The segment of each row."""
    return torch.repeat_interleave(offsets.diff(), output_size=total)


def locate(offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """The segment of each row, and the row's position within it."""
    owner = owners(offsets, total)
    return owner, torch.arange(total, device=offsets.device) - offsets.index_select(0, owner)


def per_row(column: Tensor, like: Tensor) -> Tensor:
    """(T,) -> (T, 1, ...), to broadcast against `like`."""
    return column[(..., *(None,) * (like.ndim - 1))]


def _wide(values: Tensor) -> Tensor:
    """`index_add` adds in sequence, so it needs more digits than the pairwise `torch.sum`."""
    if values.dtype in (torch.float16, torch.bfloat16):
        return values.float()
    if values.dtype == torch.float32 and values.device.type != "mps":
        return values.double()
    return values.cdouble() if values.dtype == torch.complex64 else values


def _add_up(values: Tensor, owner: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add(0, owner, values)


def _extreme(values: Tensor, owner: Tensor, count: int, largest: bool) -> Tensor:
    # scatter_reduce's gradient counts an equal starting value as a tie, and NaN equals nothing.
    start = torch.nan if values.is_floating_point() else 0
    out = values.new_full((count, *values.shape[1:]), start)
    index = per_row(owner, values).expand_as(values)
    return out.scatter_reduce(0, index, values, "amax" if largest else "amin", include_self=False)


def _with_spare_row(values: Tensor, fill: Number = 0) -> Tensor:
    return torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])


def segment_sum(values: Tensor, offsets: Tensor) -> Tensor:
    owner = owners(offsets, values.shape[0])
    return _add_up(_wide(values), owner, offsets.shape[0] - 1).to(values.dtype)


def segment_mean(values: Tensor, offsets: Tensor) -> Tensor:
    total = _add_up(_wide(values), owners(offsets, values.shape[0]), offsets.shape[0] - 1)
    return (total / per_row(offsets.diff(), total)).to(values.dtype)


def segment_logsumexp(values: Tensor, offsets: Tensor) -> Tensor:
    wide, owner, count = _wide(values), owners(offsets, values.shape[0]), offsets.shape[0] - 1
    top = _extreme(wide.detach().real, owner, count, True).nan_to_num(0.0, 0.0, 0.0)
    return (_add_up((wide - top[owner]).exp(), owner, count).log() + top).to(values.dtype)


def segment_extreme(values: Tensor, offsets: Tensor, largest: bool) -> Tensor:
    return _extreme(values, owners(offsets, values.shape[0]), offsets.shape[0] - 1, largest)


def segment_arg_extreme(values: Tensor, offsets: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    total, count, plain = values.shape[0], offsets.shape[0] - 1, values.detach()
    owner, position = locate(offsets, total)
    hit = (plain == _extreme(plain, owner, count, largest)[owner]) | plain.isnan()
    index = _extreme(torch.where(hit, per_row(position, hit), total), owner, count, False)
    # An empty segment reads the spare row.
    starts = torch.where(offsets.diff() > 0, offsets[:-1], total)
    return _with_spare_row(values).gather(0, per_row(starts, index) + index), index


def segment_softmax(values: Tensor, offsets: Tensor, log: bool) -> Tensor:
    wide, owner, count = _wide(values), owners(offsets, values.shape[0]), offsets.shape[0] - 1
    shifted = wide - _extreme(wide.detach(), owner, count, True)[owner]
    weights = shifted.exp()
    total = _add_up(weights, owner, count)[owner]
    return (shifted - total.log() if log else weights / total).to(values.dtype)


def segment_cumsum(values: Tensor, offsets: Tensor, reverse: bool) -> Tensor:
    """A doubling scan. One cumsum over all rows would carry an example's error into the next."""
    owner, position = locate(offsets, values.shape[0])
    reach = per_row(offsets.diff()[owner] - 1 - position if reverse else position, values)
    out, step = _wide(values).clone(), 1
    while bool((reach >= step).any()):
        out = torch.where(reach >= step, out + out.roll(-step if reverse else step, 0), out)
        step *= 2
    return out.to(values.dtype)


def segment_broadcast(values: Tensor, offsets: Tensor, total: int) -> Tensor:
    return _wide(values).index_select(0, owners(offsets, total)).to(values.dtype)


def to_padded(values: Tensor, offsets: Tensor, length: int, fill: Number) -> Tensor:
    rows = offsets[:-1, None] + torch.arange(length, device=offsets.device)
    return _with_spare_row(values, fill)[rows.where(rows < offsets[1:, None], values.shape[0])]


def from_padded(padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    count, length = padded.shape[:2]
    owner, position = locate(offsets, total)
    rows = torch.where(position < length, owner * length + position, count * length)
    return _with_spare_row(padded.flatten(0, 1)).index_select(0, rows)


def segment_matmul(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    rows = _wide(w)[owners(offsets, x.shape[0])]
    return (_wide(x)[..., None] * rows).sum(2).to(x.dtype)


def segment_outer(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    return segment_sum(_wide(x)[..., None] * _wide(y)[:, :, None], offsets).to(x.dtype)


def _pairs(y_offsets: Tensor, pair_offsets: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """The example of each pair, and its row and column in that example's matrix."""
    owner, position = locate(pair_offsets, total)
    width = y_offsets.diff()[owner]
    row = position // width
    return owner, row, position - row * width


def _pair_rows(
    x_offsets: Tensor, y_offsets: Tensor, pair_offsets: Tensor, total: int
) -> tuple[Tensor, Tensor]:
    """The row of x and the row of y that each pair joins."""
    owner, row, column = _pairs(y_offsets, pair_offsets, total)
    return x_offsets[owner] + row, y_offsets[owner] + column


def pair_product(
    x: Tensor, y: Tensor, x_offsets: Tensor, y_offsets: Tensor, pair_offsets: Tensor, total: int
) -> Tensor:
    i, j = _pair_rows(x_offsets, y_offsets, pair_offsets, total)
    return (_wide(x)[i] * _wide(y)[j]).sum(2).to(x.dtype)


def pair_distance(
    x: Tensor, y: Tensor, x_offsets: Tensor, y_offsets: Tensor, pair_offsets: Tensor, total: int
) -> Tensor:
    i, j = _pair_rows(x_offsets, y_offsets, pair_offsets, total)
    square = (_wide(x)[i] - _wide(y)[j]).square().sum(2)
    return square.where(square != 0, 1).sqrt().where(square != 0, 0).to(x.dtype)


def pair_matmul(
    p: Tensor,
    y: Tensor,
    x_offsets: Tensor,
    y_offsets: Tensor,
    pair_offsets: Tensor,
    total: int,
    transposed: bool,
) -> Tensor:
    if transposed:
        j, i = _pair_rows(y_offsets, x_offsets, pair_offsets, p.shape[0])
    else:
        i, j = _pair_rows(x_offsets, y_offsets, pair_offsets, p.shape[0])
    return _add_up(_wide(p)[..., None] * _wide(y)[j], i, total).to(y.dtype)


def pair_transpose(p: Tensor, x_offsets: Tensor, y_offsets: Tensor, pair_offsets: Tensor) -> Tensor:
    owner, column, row = _pairs(x_offsets, pair_offsets, p.shape[0])
    return p.index_select(0, pair_offsets[owner] + row * y_offsets.diff()[owner] + column)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    q_offsets: Tensor,
    k_offsets: Tensor,
    scale: float,
    causal: bool,
) -> Tensor:
    pair_offsets = _with_spare_row((q_offsets.diff() * k_offsets.diff()).cumsum(0)).roll(1)
    owner, row, column = _pairs(k_offsets, pair_offsets, int(pair_offsets[-1]))
    i, j = q_offsets[owner] + row, k_offsets[owner] + column
    group = q.shape[1] // max(k.shape[1], 1)
    keys, values = (_wide(t).repeat_interleave(group, 1)[j] for t in (k, v))
    scores = (_wide(q)[i] * keys).sum(2) * scale
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores.where((column <= row)[:, None], -torch.inf)
    top = _extreme(scores.detach(), i, q.shape[0], True)[i]
    masked = top == -torch.inf  # a row that sees no key gives zeros
    weights = (scores - top.where(~masked, 0)).exp()
    weights = weights / _add_up(weights, i, q.shape[0])[i].where(~masked, 1)
    return _add_up(weights[..., None] * values, i, q.shape[0]).to(q.dtype)
