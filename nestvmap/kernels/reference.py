"""The definition of every kernel, in plain PyTorch that any transform can differentiate.

These run when forward mode is active and wherever no faster form applies. They accumulate one
precision above the input, and select with `where` or an index, never by multiplying with a mask,
so that nothing of one example reaches another.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from nestvmap._compat import _torch
from nestvmap.kernels import dropout
from nestvmap.kernels.transfer import host_lengths, widest_float


def owners(offsets: Tensor, total: int) -> Tensor:
    """The segment of each row."""
    return repeated(offsets.diff(), total)


def repeated(counts: Tensor, total: int) -> Tensor:
    """Each index as often as its count says. ONNX has no `repeat_interleave` of a given size."""
    if not torch.compiler.is_exporting():
        return torch.repeat_interleave(counts, output_size=total)
    ends = counts.new_zeros(total + 1).scatter_add(0, counts.cumsum(0), torch.ones_like(counts))
    return ends.cumsum(0).narrow(0, 0, total)


def locate(offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """The segment of each row, and the row's position within it."""
    owner = owners(offsets, total)
    return owner, torch.arange(total, device=offsets.device) - offsets.index_select(0, owner)


def rows_of_runs(starts: Tensor, offsets: Tensor, total: int) -> Tensor:
    """For each row, `starts` of its segment plus its position there."""
    shift = (starts - offsets[:-1]).index_select(0, owners(offsets, total))
    return shift + torch.arange(total, device=offsets.device)


def as_column(values: Tensor, ndim: int) -> Tensor:
    """(T,) -> (T, 1, ...) with `ndim` dims, to broadcast against packed rows."""
    return values if ndim == 1 else values.view(values.shape[0], *(1,) * (ndim - 1))


def at_least_float(values: Tensor) -> Tensor:
    """Half precision as float32. Other dtypes stay as they are."""
    return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values


def one_precision_up(values: Tensor) -> Tensor:
    """`index_add` adds in sequence, so it needs more digits than the pairwise `torch.sum`."""
    if values.dtype in (torch.float32, torch.complex64):
        return values.to(torch.promote_types(values.dtype, widest_float(values.device)))
    return at_least_float(values)


def safe_sqrt(squares: Tensor) -> Tensor:
    """`sqrt` with a gradient of zero at zero, as norms and deviations have."""
    zero = squares == 0
    return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def squared_magnitude(values: Tensor) -> Tensor:
    return values.real.square() + values.imag.square() if values.is_complex() else values.square()


def _add_up(values: Tensor, owner: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add(0, owner, values)


def _extreme(values: Tensor, owner: Tensor, count: int, largest: bool) -> Tensor:
    # scatter_reduce's gradient counts an equal starting value as a tie, and NaN equals nothing.
    start = torch.nan if values.is_floating_point() else 0
    out = values.new_full((count, *values.shape[1:]), start)
    index = as_column(owner, values.ndim).expand_as(values)
    return out.scatter_reduce(0, index, values, "amax" if largest else "amin", include_self=False)


def _with_spare_row(values: Tensor, fill: Number = 0) -> Tensor:
    return torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])


def segment_sum(values: Tensor, offsets: Tensor, mean: bool) -> Tensor:
    total = _add_up(
        one_precision_up(values), owners(offsets, values.shape[0]), offsets.shape[0] - 1
    )
    return (total / as_column(offsets.diff(), total.ndim) if mean else total).to(values.dtype)


def segment_variance(
    values: Tensor,
    offsets: Tensor,
    correction: float,
    root: bool,
    widen: Callable[[Tensor], Tensor] = one_precision_up,
    add_up: Callable[..., Tensor] = segment_sum,
) -> tuple[Tensor, Tensor]:
    wide, owner = widen(values), owners(offsets, values.shape[0])
    mean = add_up(wide, offsets, True)
    centred = wide - mean.index_select(0, owner)
    if wide.dtype == values.dtype:  # with no spare digits, remove the mean's rounding error too
        centred = centred - add_up(centred, offsets, True).index_select(0, owner)
    squares = add_up(squared_magnitude(centred), offsets, False)
    lengths = as_column(offsets.diff(), values.ndim).to(squares.dtype)
    out = squares / (lengths - correction).clamp_min(0).where(lengths > 0, 0)
    return (safe_sqrt(out) if root else out).to(values.dtype.to_real()), mean.to(values.dtype)


def segment_logsumexp(values: Tensor, offsets: Tensor) -> Tensor:
    wide, owner, count = (
        one_precision_up(values),
        owners(offsets, values.shape[0]),
        offsets.shape[0] - 1,
    )
    top = _extreme(wide.detach().real, owner, count, True).nan_to_num(0.0, 0.0, 0.0)
    return (_add_up((wide - top[owner]).exp(), owner, count).log() + top).to(values.dtype)


def segment_extreme(values: Tensor, offsets: Tensor, largest: bool) -> Tensor:
    return _extreme(values, owners(offsets, values.shape[0]), offsets.shape[0] - 1, largest)


def segment_arg_extreme(values: Tensor, offsets: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    total, count, plain = values.shape[0], offsets.shape[0] - 1, values.detach()
    owner, position = locate(offsets, total)
    hit = (plain == _extreme(plain, owner, count, largest)[owner]) | plain.isnan()
    index = _extreme(torch.where(hit, as_column(position, hit.ndim), total), owner, count, False)
    # An empty segment reads the spare row.
    starts = torch.where(offsets.diff() > 0, offsets[:-1], total)
    return _with_spare_row(values).gather(0, as_column(starts, index.ndim) + index), index


def segment_softmax(values: Tensor, offsets: Tensor, log: bool) -> Tensor:
    wide, owner, count = (
        one_precision_up(values),
        owners(offsets, values.shape[0]),
        offsets.shape[0] - 1,
    )
    shifted = wide - _extreme(wide.detach(), owner, count, True)[owner]
    weights = shifted.exp()
    total = _add_up(weights, owner, count)[owner]
    return (shifted - total.log() if log else weights / total).to(values.dtype)


def _doubling(
    combine: Callable[..., Tensor], values: Tensor, offsets: Tensor, reverse: bool = False
) -> Tensor:
    """A scan by doubling. One over all rows would carry an example's error into the next."""
    owner, position = locate(offsets, values.shape[0])
    reach = as_column(offsets.diff()[owner] - 1 - position if reverse else position, values.ndim)
    # Only on the CPU do torch's own scans run in float64.
    out, step = (one_precision_up if values.is_cpu else at_least_float)(values).clone(), 1
    while step < values.shape[0]:
        out = torch.where(reach >= step, combine(out, out.roll(-step if reverse else step, 0)), out)
        step *= 2
    return out.to(values.dtype)


def segment_cumsum(values: Tensor, offsets: Tensor, reverse: bool) -> Tensor:
    return _doubling(torch.add, values, offsets, reverse)


def segment_scan(values: Tensor, offsets: Tensor, op: str) -> Tensor:
    return _doubling(torch.mul if op == "cumprod" else torch.logaddexp, values, offsets)


def rows_at(index: Tensor, offsets: Tensor) -> Tensor:
    """(T, *F): the rows at these positions within each row's own segment."""
    return index + as_column(offsets.index_select(0, owners(offsets, index.shape[0])), index.ndim)


def segment_arg_scan(values: Tensor, offsets: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """One scan over all rows, of ranks that are lifted so that each segment beats those before."""
    owner = owners(offsets, values.shape[0])
    keys = values if largest else -values if values.is_floating_point() else ~values
    ranks = _sortable(keys.detach()).argsort(dim=0, stable=True).argsort(dim=0)
    rows = (ranks + as_column(owner, ranks.ndim) * ranks.shape[0]).cummax(0).indices
    return values.gather(0, rows), rows - as_column(offsets[owner], rows.ndim)


def _sortable(values: Tensor) -> Tensor:
    """With one kind of NaN, as a GPU's radix sort goes by their bits."""
    return values.masked_fill(values.isnan(), torch.nan) if values.is_floating_point() else values


def segment_argsort(values: Tensor, offsets: Tensor, descending: bool, stable: bool) -> Tensor:
    """By value, then by segment."""
    owner = owners(offsets, values.shape[0])
    rows = _sortable(values).argsort(dim=0, descending=descending, stable=True)
    rows = rows.gather(0, owner[rows].argsort(dim=0, stable=True))
    return rows - as_column(offsets[owner], rows.ndim)


def segment_topk(
    values: Tensor, offsets: Tensor, kept: Tensor, total: int, largest: bool, in_order: bool
) -> Tensor:
    return copy_runs(segment_argsort(values, offsets, largest, True), offsets[:-1], kept, total)


def segment_select(values: Tensor, offsets: Tensor, op: str, k: Tensor | None) -> Tensor:
    order, total = segment_argsort(values, offsets, False, True), values.shape[0]
    starts, lengths = (as_column(t, values.ndim) for t in (offsets[:-1], offsets.diff()))
    if k is not None:
        rank = as_column(k - 1, values.ndim)
    elif op == "mode":  # the least of the commonest values is where the count of repeats peaks
        owner, position = (as_column(t, values.ndim) for t in locate(offsets, total))
        ordered = values.gather(0, offsets[owner] + order)
        repeats = (ordered == ordered.roll(1, 0)) & (position > 0)
        rows = as_column(torch.arange(total, device=values.device), values.ndim)
        runs = rows - rows.masked_fill(repeats, 0).cummax(0).values
        rank = segment_arg_extreme(runs, offsets, True)[1]
    else:
        numbers = segment_sum((~values.isnan()).long(), offsets, False)
        rank = (numbers - 1).clamp_min(0) // 2
        rank = rank if op == "nanmedian" else rank.where(numbers == lengths, numbers)
    rows = (starts + rank).where(lengths > 0, total).expand(-1, *values.shape[1:])
    return _with_spare_row(order).gather(0, rows)


def segment_flip(values: Tensor, offsets: Tensor) -> Tensor:
    total = values.shape[0]
    ends = (offsets[:-1] + offsets[1:] - 1).index_select(0, owners(offsets, total))
    return values.index_select(0, ends - torch.arange(total, device=offsets.device))


def copy_runs(values: Tensor, starts: Tensor, offsets: Tensor, total: int) -> Tensor:
    return values.index_select(0, rows_of_runs(starts, offsets, total))


def segment_broadcast(values: Tensor, offsets: Tensor, total: int) -> Tensor:
    return one_precision_up(values).index_select(0, owners(offsets, total)).to(values.dtype)


def to_padded(values: Tensor, offsets: Tensor, length: int, fill: Number) -> Tensor:
    rows = offsets[:-1, None] + torch.arange(length, device=offsets.device)
    return _with_spare_row(values, fill)[rows.where(rows < offsets[1:, None], values.shape[0])]


def from_padded(padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    count, length = padded.shape[:2]
    owner, position = locate(offsets, total)
    rows = torch.where(position < length, owner * length + position, count * length)
    return _with_spare_row(padded.flatten(0, 1)).index_select(0, rows)


def _blocks(offsets: Tensor, total: int) -> tuple[int, Tensor, Tensor]:
    """Cuts segments into blocks of one size, so that no matrix is repeated for every row.

    Returns that size, each row's place among the blocks' rows, and each block's segment. The size
    is the mean length, which gives at most three blocks for each segment.
    """
    count = offsets.shape[0] - 1
    size = max(total // count, 1) if type(total) is type(count) is int and count else 1
    first = offsets[:-1] // size + torch.arange(count, device=offsets.device)
    owner, position = locate(offsets, total)
    blocks = torch.arange(total // size + count, device=offsets.device)
    return size, first[owner] * size + position, torch.searchsorted(first, blocks, right=True) - 1


def _in_blocks(rows: Tensor, size: int, places: Tensor, count: int) -> Tensor:
    """(T, H, K) -> (blocks, H, size, K), with zeros in the gaps."""
    spread = (
        one_precision_up(rows)
        .new_zeros(count * size, *rows.shape[1:])
        .index_add(0, places, one_precision_up(rows))
    )
    return spread.unflatten(0, (count, size)).transpose(1, 2)


def segment_matmul(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    size, places, owner = _blocks(offsets, x.shape[0])
    product = _times(_in_blocks(x, size, places, owner.shape[0]), one_precision_up(w)[owner])
    return product.transpose(1, 2).flatten(0, 1)[places].to(x.dtype)


def segment_outer(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    size, places, owner = _blocks(offsets, x.shape[0])
    a, b = (_in_blocks(rows, size, places, owner.shape[0]) for rows in (x, y))
    return _add_up(_times(a.mT, b), owner, offsets.shape[0] - 1).to(x.dtype)


def _times(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point() or a.is_complex():
        return a @ b
    return (a[..., None] * b[..., None, :, :]).sum(-2)  # a GPU has no matmul for integers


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
    return (one_precision_up(x)[i] * one_precision_up(y)[j]).sum(2).to(x.dtype)


def pair_distance(
    x: Tensor, y: Tensor, x_offsets: Tensor, y_offsets: Tensor, pair_offsets: Tensor, total: int
) -> Tensor:
    i, j = _pair_rows(x_offsets, y_offsets, pair_offsets, total)
    square = (one_precision_up(x)[i] - one_precision_up(y)[j]).square().sum(2)
    return square.where(square != 0, 1).sqrt().where(square != 0, 0).to(x.dtype)


def pair_minkowski(
    x: Tensor, y: Tensor, xo: Tensor, yo: Tensor, po: Tensor, total: int, p: float
) -> Tensor:
    i, j = _pair_rows(xo, yo, po, total)
    gaps = at_least_float(x)[i] - at_least_float(y)[j]
    if not x.shape[2]:
        return gaps.sum(2).to(x.dtype)
    if p == torch.inf:  # as in `cdist`, a NaN is passed over
        gaps = gaps.masked_fill(gaps.isnan(), 0)
        reach = gaps.detach().abs().amax(2, keepdim=True)
        ties = (gaps.abs() - reach).where((gaps.abs() == reach) & reach.isfinite(), 0)
        return (reach[..., 0] + ties.sum(2)).to(x.dtype)  # each tie gets the whole gradient
    return torch.linalg.vector_norm(gaps, p, 2).to(x.dtype)


def minkowski_slopes(gaps: Tensor, distances: Tensor, p: float) -> Tensor:
    """The derivative of each distance (..., 1) by its differences (..., K)."""
    if p in (0, 1):
        return gaps.sign() * p
    if p == torch.inf:
        return gaps.sign() * (gaps.abs() == distances)
    flat = (gaps == 0) | (distances == 0)
    shares = (gaps.abs() / distances.masked_fill(distances == 0, 1)).masked_fill(flat, 1)
    return (gaps.sign() * shares ** (p - 1)).masked_fill(flat, 0)


def pair_minkowski_backward(
    grad: Tensor,
    distances: Tensor,
    x: Tensor,
    y: Tensor,
    xo: Tensor,
    yo: Tensor,
    po: Tensor,
    p: float,
    transposed: bool,
) -> Tensor:
    """The gradient of x. If `transposed`, the pair buffers hold (m, n) matrices."""
    total = grad.shape[0]
    i, j = _pair_rows(yo, xo, po, total)[::-1] if transposed else _pair_rows(xo, yo, po, total)
    gaps = x[i] - y[j] if p == torch.inf else at_least_float(x)[i] - at_least_float(y)[j]
    terms = grad[..., None] * minkowski_slopes(gaps, distances[..., None], p)
    return _add_up(one_precision_up(terms), i, x.shape[0]).to(x.dtype)


def pair_matmul(
    p: Tensor,
    y: Tensor,
    origin: Tensor | None,
    x_offsets: Tensor,
    y_offsets: Tensor,
    pair_offsets: Tensor,
    total: int,
    transposed: bool,
) -> Tensor:
    """Row i is the sum over j of `p[i, j] * (y[j] - origin[i])`."""
    if transposed:
        j, i = _pair_rows(y_offsets, x_offsets, pair_offsets, p.shape[0])
    else:
        i, j = _pair_rows(x_offsets, y_offsets, pair_offsets, p.shape[0])
    rows = (
        one_precision_up(y)[j]
        if origin is None
        else one_precision_up(y)[j] - one_precision_up(origin)[i]
    )
    return _add_up(one_precision_up(p)[..., None] * rows, i, total).to(y.dtype)


def pair_compose(a: Tensor, b: Tensor, no: Tensor, mo: Tensor, ko: Tensor, *rest: Any) -> Tensor:
    ao, bo, po, total, triples = rest
    owner, row, column = _pairs(ko, po, total)
    depth, width = mo.diff()[owner], ko.diff()[owner]
    entry, step = locate(torch.constant_pad_nd(depth.cumsum(0), (1, 0)), triples)
    i = (ao[owner] + row * depth)[entry] + step
    j = (bo[owner] + column)[entry] + step * width[entry]
    return _add_up(one_precision_up(a)[i] * one_precision_up(b)[j], entry, total).to(a.dtype)


def pair_transpose(p: Tensor, x_offsets: Tensor, y_offsets: Tensor, pair_offsets: Tensor) -> Tensor:
    owner, column, row = _pairs(x_offsets, pair_offsets, p.shape[0])
    return p.index_select(0, pair_offsets[owner] + row * y_offsets.diff()[owner] + column)


class _Weights:
    """The attention weights of every (query, key) pair, (P, H), and products with them."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        bias: Tensor | None,
        q_offsets: Tensor,
        k_offsets: Tensor,
        scale: float,
        causal: bool,
        product: Callable[..., Tensor] = pair_product,
        matmul: Callable[..., Tensor] = pair_matmul,
    ) -> None:
        pair_offsets = offsets_of_pairs(q_offsets, k_offsets)
        total: Any
        if bias is not None:
            total = bias.shape[0]
        elif _torch.is_traced(q_offsets):
            total = pair_offsets[-1].item()
        else:
            total = (host_lengths(q_offsets) * host_lengths(k_offsets)).sum().item()
        owner, row, column = _pairs(k_offsets, pair_offsets, total)
        query, queries, keys = q_offsets[owner] + row, q.shape[0], k.shape[0]
        forth, back = (q_offsets, k_offsets, pair_offsets), (k_offsets, q_offsets, pair_offsets)
        group = q.shape[1] // max(k.shape[1], 1)

        def wide(x: Tensor) -> Tensor:
            return at_least_float(x).repeat_interleave(group, 1)

        self.dot = lambda x, y: product(at_least_float(x), wide(y), *forth, total)
        self.mix_keys = lambda p, y: matmul(p, wide(y), None, *forth, queries, False)
        self.mix_queries = lambda p, x: (
            matmul(p, at_least_float(x), None, *back, keys, True)
            .unflatten(1, (k.shape[1], group))
            .sum(2)
        )
        self.factors = lambda noise, p: dropout.factors(
            noise[query], column[:, None], p, at_least_float(q).dtype
        )
        self.query, self.row_sum = (
            query,
            lambda p: _add_up(one_precision_up(p), query, queries).to(p.dtype),
        )

        scores = self.dot(q, k) * scale
        if bias is not None:
            scores = scores + bias.to(scores.dtype)
        if causal:
            scores = scores.where((column <= row)[:, None], -torch.inf)
        top = scores.new_full(q.shape[:2], -torch.inf)
        top = top.scatter_reduce(0, query[:, None].expand_as(scores), scores.detach(), "amax")
        blind = top == -torch.inf
        top = top.where(~blind, 0)  # a query that sees no key gives zeros
        weights = (scores - top[query]).exp()
        mass = self.row_sum(weights).where(~blind, 1)
        self.p, self.stats = weights / mass[query], torch.stack([top, mass.detach().log()], 2)


def offsets_of_pairs(x_offsets: Tensor, y_offsets: Tensor) -> Tensor:
    return torch.constant_pad_nd((x_offsets.diff() * y_offsets.diff()).cumsum(0), (1, 0))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    noise: Tensor | None,
    q_offsets: Tensor,
    k_offsets: Tensor,
    pair_offsets: Tensor | None,
    scale: float,
    causal: bool,
    dropout_p: float,
    max_q: int | None,
    max_k: int | None,
) -> tuple[Tensor, Tensor]:
    """The result, and two terms (Tq, H, 2) that add up to each query's logsumexp.

    They stay apart because a bias such as -1e30 would absorb the smaller one.
    """
    weights = _Weights(q, k, bias, q_offsets, k_offsets, scale, causal)
    p = weights.p if noise is None else weights.p * weights.factors(noise, dropout_p)
    return weights.mix_keys(p, v).to(q.dtype), weights.stats


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    noise: Tensor | None,
    out: Tensor,
    stats: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    pair_offsets: Tensor | None,
    scale: float,
    causal: bool,
    dropout_p: float,
    max_q: int | None,
    max_k: int | None,
    bias_grad: bool,
    **pair_kernels: Callable[..., Tensor],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and bias; the last has no rows unless `bias_grad`.

    `out` and `stats` only save the fast forms some work. The result is a function of the rest.
    """
    weights = _Weights(q, k, bias, q_offsets, k_offsets, scale, causal, **pair_kernels)
    p, dp, kept = weights.p, weights.dot(grad, v), weights.p
    if noise is not None:
        factors = weights.factors(noise, dropout_p)
        dp, kept = dp * factors, p * factors
    ds = p * (dp - weights.row_sum(p * dp)[weights.query])
    return (
        (weights.mix_keys(ds, k) * scale).to(q.dtype),
        (weights.mix_queries(ds, q) * scale).to(q.dtype),
        weights.mix_queries(kept, grad).to(q.dtype),
        ds.to(bias.dtype) if bias is not None and bias_grad else q.new_empty(0, q.shape[1]),
    )


ROUNDS = ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15))  # SplitMix64's shifts and factors


def noise(out: Tensor, starts: Tensor, steps: Tensor, seed: int) -> Tensor:
    x = starts[:, None] + (steps + seed)
    for shift, factor in ROUNDS:
        x = x.bitwise_xor_(x >> shift).mul_(factor)
    if out.dtype == torch.int64:
        return torch.bitwise_xor(x, x >> 32, out=out)
    digits = 24 if out.dtype == torch.float32 else 53
    top = x.bitwise_right_shift_(64 - digits).add_(2 ** (digits - 1))
    return out.copy_(top).mul_(2.0**-digits)
