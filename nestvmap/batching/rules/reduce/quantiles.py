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
    at_rank,
    can_match_ties,
    has_ties,
    in_order,
    ranking,
    redo_ties,
    select_fixed,
    values_and_indices,
)
from nestvmap.batching.signals import Decline
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap
from nestvmap.batching.toolkit.checks import require_nonempty
from nestvmap.batching.toolkit.dims import all_fixed, reduced_dims
from nestvmap.batching.toolkit.gradients import may_be_differentiated
from nestvmap.batching.toolkit.lines import by_length, lengths_of, lines_of, shared_by_ties
from nestvmap.kernels.reference import as_column

# Whether this torch multiplies q by the length in double precision, where 0.9f * 10 is below 9.
_ELEVEN = torch.arange(11, dtype=torch.float32, device="cpu")
RANKS_ARE_DOUBLE = bool(_ELEVEN.quantile(0.9, interpolation="lower") == 8)


def _median_rank(lines: Lines, skips_nan: bool) -> tuple[Tensor, Tensor]:
    """The rank of each line's median, and how many of its elements are numbers. NaN sorts last."""
    length = lengths_of(lines)
    numbers = kernels.segment_sum((~lines.packed.isnan()).long(), lines.offsets)
    middle = (numbers - 1).clamp_min(0) // 2
    return middle if skips_nan else middle.where(numbers == length, numbers), numbers


def _median_of_all(x: BatchedNested, skips_nan: bool) -> BatchedNested:
    dims = list(range(x.ndim))
    if not x.dtype.is_floating_point:
        require_nonempty(x.dims[d] for d in dims)
    lines = lines_of(x, dims)
    values = in_order(lines, ranking(lines)).detach()
    # An empty example reads a spare NaN.
    spare = values.new_full((1,), torch.nan if x.dtype.is_floating_point else 0)
    rows = lines.offsets[:-1] + _median_rank(lines, skips_nan)[0]
    value = torch.cat([values, spare])[rows.where(lengths_of(lines) > 0, values.shape[0])]
    return lines.reduced(shared_by_ties(lines, value) if x.dtype.is_floating_point else value)


def median(op: Op) -> Op:
    skips_nan = op.__name__ == "nanmedian"

    def apply(input: BatchedNested, dim: Any = None, keepdim: bool = False) -> Any:
        if input.dtype == torch.bool:
            raise Decline("the input is boolean")
        if dim is None:
            return _median_of_all(input, skips_nan)
        dims = reduced_dims(input, dim)
        if all_fixed(input, dims):
            return select_fixed(op, input, dims, keepdim)
        require_nonempty(input.dims[d] for d in dims)
        lines = Lines(input, dims)
        rank, numbers = _median_rank(lines, skips_nan)
        index = at_rank(lines, ranking(lines), rank)
        if skips_nan and can_match_ties(input):
            index = redo_ties(lines, numbers == 0, lambda block, _: op(block, 1, True)[1], index)
        return values_and_indices(getattr(torch.return_types, op.__name__), lines, index, keepdim)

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
    x.run.require((levels >= 0) & (levels <= 1), "q is outside [0, 1]")
    return levels


def _interpolated(
    lines: Lines, values: Tensor, levels: Tensor, skips_nan: bool, interpolation: str
) -> Tensor:
    """(lines, levels, ...): the quantiles of the sorted `values`."""
    wide = RANKS_ARE_DOUBLE and values.device.type != "mps"
    levels = (levels.double() if wide else levels)[(..., *(None,) * (values.ndim - 1))]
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
