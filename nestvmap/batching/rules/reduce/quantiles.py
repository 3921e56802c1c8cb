"""Medians and quantiles."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap import kernels
from nestvmap.batching.layout import Frame, Lines, batched
from nestvmap.batching.number import Number
from nestvmap.batching.registry import Op, family
from nestvmap.batching.rules.reduce.sorting import (
    can_match_ties,
    has_ties,
    in_order,
    ranking,
    require_order,
    select,
    select_fixed,
)
from nestvmap.batching.signals import Decline
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap
from nestvmap.batching.toolkit.checks import decline_below, require_nonempty
from nestvmap.batching.toolkit.dims import all_fixed, reduced_dims
from nestvmap.batching.toolkit.gradients import may_be_differentiated
from nestvmap.batching.toolkit.lines import by_length, lengths_of, lines_of, shared_by_ties
from nestvmap.batching.toolkit.per_example import has_large_examples, separately
from nestvmap.kernels.order import segment_select
from nestvmap.kernels.reference import as_column
from nestvmap.kernels.transfer import widest_float

# Whether this torch multiplies q by the length in double precision, where 0.9f * 10 is below 9.
_ELEVEN = torch.arange(11, dtype=torch.float32, device="cpu")
RANKS_ARE_DOUBLE = bool(_ELEVEN.quantile(0.9, interpolation="lower") == 8)


def _median_of_all(op: Op, x: BatchedNested) -> BatchedNested:
    if has_large_examples(x):
        return separately(op, [x], [])
    dims, floating = list(range(x.ndim)), x.dtype.is_floating_point
    require_order(x)
    if not floating:
        decline_below(1, x.dims, "an empty example of integers has no NaN to give")
    lines = lines_of(x, dims)
    values = lines.packed.detach()
    rows = lines.offsets[:-1] + segment_select(values, lines.offsets, op.__name__)
    if x.run.traced or not lines.partition.min:  # an empty example reads a spare NaN
        rows = rows.where(lengths_of(lines) > 0, values.shape[0])
        values = torch.cat([values, values.new_full((1,), torch.nan if floating else 0)])
    value = values[rows]
    return lines.reduced(
        shared_by_ties(lines, value) if floating and may_be_differentiated(x.packed) else value
    )


def median(op: Op) -> Op:
    def apply(input: BatchedNested, dim: Any = None, keepdim: bool = False) -> Any:
        if input.dtype == torch.bool:
            raise Decline("the input is boolean")
        if dim is None:
            return _median_of_all(op, input)
        dims = reduced_dims(input, dim)
        if all_fixed(input, dims):
            return select_fixed(op, input, dims, keepdim)
        require_nonempty(input.dims[d] for d in dims)
        return select(op.__name__, Lines(input, dims), keepdim)

    return apply


family(median, "median nanmedian")


def _levels(q: Any, lines: Lines) -> Tensor:
    """(lines or 1, levels): the quantiles that are asked for."""
    x = lines.x
    if not isinstance(q, (Tensor, Number)):
        if not 0 <= q <= 1:
            raise Decline("q is outside [0, 1]")
        return torch.full((1, 1), q, dtype=x.dtype, device=x.device)
    if isinstance(q, Tensor) and (q.dtype != x.dtype or q.ndim > 1):
        raise Decline("q has the wrong dtype or rank")
    if isinstance(q, Tensor) and type(q) is not BatchedNested:
        levels = q.reshape(1, q.numel())
    else:
        q = batched(q, x.device)
        frame = Frame(x.run, [*(x.dims[a] for a in lines.outer), q.dims[0] if q.ndim else 1])
        if q.axes:
            raise Decline("the number of quantiles differs between examples")
        levels = frame.fill(q).to(x.dtype)
    x.run.require_or_assert((levels >= 0) & (levels <= 1), "q is outside [0, 1]")
    return levels


def _interpolated(
    lines: Lines, values: Tensor, levels: Tensor, skips_nan: bool, interpolation: str
) -> Tensor:
    """(lines, levels, ...): the quantiles of the sorted `values`."""
    levels = levels.to(widest_float(values.device)) if RANKS_ARE_DOUBLE else levels
    levels = levels[(..., *(None,) * (values.ndim - 1))]
    numbers = kernels.segment_sum((~values.isnan()).long(), lines.offsets)[:, None]
    last = lengths_of(lines)[:, None] - 1
    if skips_nan:
        ranks = (levels * (numbers - 1)).clamp_min(0)
    else:
        ranks = (levels * last).where(numbers > last, last)
    starts = as_column(lines.offsets[:-1], ranks.ndim)

    def read(rank: Tensor) -> Tensor:
        rows = starts + rank.long().clamp_min(0).minimum(last)
        return values.gather(0, rows.flatten(0, 1)).view(rows.shape)

    if interpolation in ("linear", "midpoint"):
        weight = (ranks - ranks.long()).to(values.dtype) if interpolation == "linear" else 0.5
        return read(ranks).lerp(read(ranks.ceil()), weight)
    rounding = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
    return read(rounding[interpolation](ranks))


def quantile(op: Op) -> Op:
    def apply(
        input: Tensor,
        q: Any,
        dim: Any = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
    ) -> BatchedNested:
        x = batched(input)
        if x.dtype not in (torch.float32, torch.float64):
            raise Decline("quantile needs float32 or float64")
        require_nonempty(x.dims)
        lines = Lines(x, reduced_dims(x, dim))
        order, levels = ranking(lines), _levels(q, lines)
        values = in_order(lines, order)
        out = _interpolated(lines, values, levels, op.__name__ == "nanquantile", interpolation)
        if may_be_differentiated(x.packed) and can_match_ties(
            x
        ):  # one of equal values gets the gradient
            tied = has_ties(lines, order)
            if is_batched(q) and tied.any():
                raise Decline("q differs between examples, and equal values need a gradient")
            for group, rows, _ in by_length(lines, tied, torch.zeros_like(tied)):
                own = op(lines.packed[rows], levels[0], 1, interpolation=interpolation)
                out = out.index_copy(0, group, own.transpose(0, 1))
        one = lines.reduced(out[:, 0] if out.shape[1] else out.sum(1), keepdim)
        if not isinstance(q, Tensor) or not q.ndim:
            return one
        packed = out.reshape(*out.shape[:2], *one.packed.shape[1:])
        return wrap(x.run, packed, (out.shape[1], *one.dims), tuple(a + 1 for a in one.axes))

    return apply


family(quantile, "quantile nanquantile")
