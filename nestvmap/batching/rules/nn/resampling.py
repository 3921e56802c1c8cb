"""Interpolation. Source coordinates are computed in the precision and order of torch's kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap import kernels
from nestvmap.batching.layout import as_size
from nestvmap.batching.number import Number
from nestvmap.batching.registry import rule
from nestvmap.batching.rules.nn.pooling import adaptive_average
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested
from nestvmap.batching.toolkit.checks import decline_below, require_nonempty
from nestvmap.batching.toolkit.dims import any_ragged, ragged_dims_in, shape_of
from nestvmap.batching.toolkit.per_example import separately
from nestvmap.batching.toolkit.windows import (
    Axis,
    Windows,
    in_one_call,
    prefers_separate_calls,
    reserve_output,
)
from nestvmap.kernels.reference import as_column
from nestvmap.kernels.thresholds import thresholds_for
from nestvmap.kernels.transfer import take

# For each mode: the taps in one dim, and the numbers of spatial dims that it takes.
MODES = {
    "nearest": (1, (1, 2, 3)),
    "nearest-exact": (1, (1, 2, 3)),
    "area": (1, (1, 2, 3)),
    "linear": (2, (1,)),
    "bilinear": (2, (2,)),
    "trilinear": (2, (3,)),
    "bicubic": (4, (2,)),
    "lanczos": (6, (2,)),
}
AMBIGUOUS = "torch's kernels round these source coordinates in different ways"


def _input_step(axis: Axis, factor: float | None, corners: bool, dtype: torch.dtype) -> Tensor:
    """The distance in the input between neighbouring outputs."""
    if corners:
        return ((axis.n_in - 1).to(dtype) / (axis.n_out - 1)).where(axis.n_out > 1, 0)
    if factor is None:
        return axis.n_in.to(dtype) / axis.n_out
    return torch.full_like(axis.n_in, 1 / factor, dtype=dtype)


def _nearest(axis: Axis, factor: float | None, exact: bool, dtype: torch.dtype) -> Tensor:
    source = (axis.place.float() + 0.5 * exact) * _input_step(axis, factor, False, torch.float32)
    taps, run = source.long().minimum(axis.n_in - 1), current()
    if run.can_read(taps) and (exact or dtype == torch.float64):
        # One CPU kernel works in the input's dtype, and takes half a pixel off before it rounds.
        other = (axis.place.double() + 0.5 * exact) * _input_step(axis, factor, False, dtype)
        other = (other - 0.5).to(dtype) + 0.5 if exact else other
        run.decline_unless(taps == other.float().long().minimum(axis.n_in - 1), AMBIGUOUS)
    return taps


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic kernel, for distances up to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return near.where(distance <= 1, (((distance - 5) * distance + 8) * distance - 4) * a)


def _smooth(axis: Axis, step: Tensor, corners: bool, cubic: bool) -> tuple[Tensor, Tensor]:
    """The taps and the weights of linear or cubic interpolation."""
    place = axis.place.to(step.dtype)
    source = step * place if corners else step * (place + 0.5) - 0.5
    source = source if cubic else source.clamp(min=0)
    left = source.floor().long().minimum(axis.n_in - 1)
    share = (source - left).clamp(0, 1)
    if cubic:
        offsets = torch.arange(-1, 3, device=left.device)
        taps = (left + offsets).clamp(min=0).minimum(axis.n_in - 1)
        return taps, _cubic((share - offsets).abs(), -0.75)
    right = left + ((left < axis.n_in - 1) & (axis.n_in != axis.n_out))
    return torch.cat([left, right], 1), torch.cat([1 - share, share], 1)


def _antialiased(
    windows: Windows, axes: Sequence[Axis], steps: Sequence[Tensor], mode: str
) -> Tensor:
    """A filter that widens with the step when shrinking, normalised over its taps in the image."""
    widths = [step.clamp(min=1) for step in steps]
    centres = [step * (axis.place.to(step.dtype) + 0.5) for axis, step in zip(axes, steps)]
    firsts, counts = [], []
    for axis, centre, width in zip(axes, centres, widths):
        reach = width * (MODES[mode][0] / 2)
        firsts.append((centre - reach + 0.5).long().clamp(min=0))
        counts.append((centre + reach + 0.5).long().minimum(axis.n_in) - firsts[-1])
        if windows.run.can_read(centre):  # only rounding can bring this about
            windows.run.decline_unless(counts[-1] > 0, "an output lies beyond the input")
    spans, parts = windows.spans(firsts, counts), []
    for entry, at, centre, width in zip(spans.entries, spans.coordinates, centres, widths):
        distance = ((at - take(centre, entry) + 0.5) / take(width, entry)).abs()
        if mode == "bilinear":
            part = (1 - distance).clamp(min=0)
        elif mode == "bicubic":
            part = _cubic(distance.clamp(max=2), -0.5)
        else:
            part = (distance.sinc() * (distance / 3).sinc()).where(distance < 3, 0)
        parts.append(part)
    weights, offsets = parts[0] * parts[1], spans.partition.offsets(windows.device)
    total = kernels.segment_sum(spans.values * as_column(weights, spans.values.ndim), offsets)
    return total / as_column(kernels.segment_sum(weights, offsets), total.ndim)


def _output(dims: Sequence[Any], size: Any, scale_factor: Any) -> tuple[list[Any], list[Any]]:
    """The output's spatial size, and the factors that gave it, if any."""
    if (size is None) == (scale_factor is None):
        raise Decline("exactly one of size and scale_factor is needed")
    given = scale_factor if size is None else size
    given = list(given) if isinstance(given, (tuple, list)) else [given] * len(dims)
    if len(given) != len(dims) or any(isinstance(n, Tensor) and n.ndim for n in given):
        raise Decline("the size does not match the input's dims")
    if size is not None:
        return [as_size(n) for n in given], []
    if not all(isinstance(factor, (int, float)) for factor in given):
        raise Decline("a scale factor is not a number")
    return [math.trunc(n * (factor * 1.0)) for n, factor in zip(dims, given)], given


def _decline_if_ambiguous(n: Any, out: Any, factor: float, nearest: bool) -> None:
    """Some kernels ignore the factor when the size stays the same or doubles, and others do not."""
    for ratio in (1, 2) if nearest else (1,):
        if ratio < factor < ratio + 0.5:
            if type(n) is Size:
                if not n.guard_at_least(math.ceil(1 / (factor - ratio)) + 1):
                    clear = (n.values * ratio != out.values) | (n.values == 1)
                    n.run.decline_unless(clear, AMBIGUOUS)
            elif n * ratio == out and n > 1:
                raise Decline(AMBIGUOUS)


@rule("F.interpolate")
def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    dims, rank = shape_of(input), input.ndim - 2
    if mode not in MODES:
        raise Decline(f"the mode is {mode!r}")
    taps, ranks = MODES[mode]
    if (
        rank not in ranks
        or (taps == 1 and align_corners is not None)
        or (antialias and (taps == 1 or rank != 2))
        or (recompute_scale_factor and size is not None)
    ):
        raise Decline("the options do not suit the mode or the input")
    sizes, factors = _output(dims[2:], size, scale_factor)
    factors = [] if recompute_scale_factor else factors
    require_nonempty([*dims[1:], *sizes])
    reserve_output((*dims[:2], *sizes), input)
    if mode == "area":
        return adaptive_average(input, sizes, rank)

    def call(x: Tensor, *amounts: Any) -> Tensor:
        amount: dict[str, Any] = {"scale_factor" if factors else "size": amounts}
        return F.interpolate(
            x, **amount, mode=mode, align_corners=align_corners, antialias=antialias
        )

    if type(input) is BatchedNested and not any_ragged([*dims[2:], *sizes]):
        return in_one_call(lambda x: call(x, *(factors or sizes)), input, rank)
    cost = taps**rank * (thresholds_for(input.device).varying_window_cost if antialias else 1)
    if prefers_separate_calls(input, sizes, cost) or (
        antialias and prefers_separate_calls(input, dims[2:], cost)
    ):
        return separately(call, [input, *(factors or sizes)], ragged_dims_in((*dims[:2], *sizes)))
    if not (input.dtype.is_floating_point or (input.dtype == torch.uint8 and taps == 1)):
        raise Decline("torch interpolates integers in fixed point, or not at all")
    if any(isinstance(factor, Number) for factor in factors):
        raise Decline("the scale factor differs between examples")
    if mode == "lanczos" or (antialias and input.dtype.itemsize < 4):
        call(torch.zeros(1, 1, 1, 1, dtype=input.dtype, device=input.device), 1, 1)  # may not exist
    for n, out, factor in zip(dims[2:], sizes, factors):
        _decline_if_ambiguous(n, out, factor, mode == "nearest")

    windows, corners = Windows(input, sizes), bool(align_corners)
    axes, factors = [windows.axis(dim) for dim in range(rank)], factors or [None] * rank
    dtype = torch.float64 if input.dtype == torch.float64 else torch.float32
    if taps == 1:
        nearest = [_nearest(a, f, mode == "nearest-exact", dtype) for a, f in zip(axes, factors)]
        return windows.wrap(windows.gather(nearest).squeeze(1))
    steps = [_input_step(axis, factor, corners, dtype) for axis, factor in zip(axes, factors)]
    if antialias:
        if corners:
            raise Decline("antialiasing with aligned corners")
        decline_below(2, [sizes[1]], "torch's CPU kernel misreads the rows of a single column")
        return windows.wrap(_antialiased(windows, axes, steps, mode).to(input.dtype))
    tables, shares = zip(*(_smooth(a, s, corners, taps == 4) for a, s in zip(axes, steps)))
    return windows.wrap(windows.blend(tables, shares))
