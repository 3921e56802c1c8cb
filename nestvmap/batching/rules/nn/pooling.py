"""Pooling over sliding and adaptive windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap import kernels
from nestvmap.batching.layout import as_size
from nestvmap.batching.registry import Op, family
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested
from nestvmap.batching.toolkit.checks import decline_below, require_nonempty
from nestvmap.batching.toolkit.dims import any_ragged, ragged_dims_in, shape_of
from nestvmap.batching.toolkit.per_example import separately
from nestvmap.batching.toolkit.windows import (
    Axis,
    Slide,
    Spans,
    Windows,
    in_one_call,
    per_dim,
    prefers_separate_calls,
    slide_over,
)
from nestvmap.kernels.reference import as_column, at_least_float
from nestvmap.kernels.thresholds import thresholds_for
from nestvmap.kernels.transfer import take


def _rank(op: Op) -> int:
    return int(next(c for c in op.__name__ if c.isdigit()))


def _pool_slides(
    rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any
) -> list[Slide]:
    unset = stride is None or (isinstance(stride, (tuple, list)) and not stride)
    slides = Slide.all(rank, kernel_size, kernel_size if unset else stride, dilation, padding)
    if any(slide.before > slide.width // 2 for slide in slides):
        raise Decline("the padding is more than half the window")
    return slides


def _require_float(x: Tensor) -> None:
    if not x.dtype.is_floating_point:
        raise Decline("the input is not floating-point")


def _inner_taps(slide: Slide, axis: Axis) -> Tensor:
    """A tap in the padding repeats the nearest one inside, which changes no maximum."""
    taps, step = slide.taps(axis), slide.dilation
    if step == 1:
        return taps.clamp_(min=0).minimum(axis.n_in - 1)
    first = taps[:, :1] % step
    return taps.maximum(first).minimum(first + (axis.n_in - 1 - first) // step * step)


def _largest(values: Tensor) -> tuple[Tensor, Tensor]:
    """The maximum along dim 1 and its index, which is that of the first tie or the last NaN."""
    rows, count, *fixed = values.shape
    if current().traced:
        backwards = count - 1 - values.flip(1).argmax(1, keepdim=True)
        nan = values.isnan().any(1, keepdim=True)
        tap = backwards.where(nan, values.argmax(1, keepdim=True))
        return values.gather(1, tap).squeeze(1), tap.squeeze(1)
    # Several times faster: torch's pooling kernel, with the windows as the rows of one image.
    image = values.reshape(1, rows, count, math.prod(fixed)).permute(0, 3, 1, 2)
    best, place = (
        t.permute(0, 2, 3, 1).reshape(rows, *fixed)
        for t in F.max_pool2d(image, (1, count), return_indices=True)
    )
    return best, place - as_column(torch.arange(rows, device=place.device) * count, place.ndim)


def max_pool(op: Op) -> Op:
    rank, always_indices = _rank(op), op.__name__.endswith("indices")
    pool = getattr(F, f"max_pool{rank}d")

    def apply(
        input: BatchedNested,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        slides = _pool_slides(rank, kernel_size, stride, padding, dilation)
        sizes, indices = slide_over(input, slides, ceil_mode), always_indices or return_indices

        def call(x: Tensor) -> Any:
            return pool(x, kernel_size, stride, padding, dilation, ceil_mode, indices)

        if not any_ragged(sizes):
            return in_one_call(call, input, rank)
        if prefers_separate_calls(input, sizes, math.prod(slide.width for slide in slides)):
            return separately(call, [input], ragged_dims_in((*input.dims[:-rank], *sizes)))
        if rank == 1:
            _require_float(input)
        for slide, n in zip(slides, input.dims[-rank:]):
            if slide.before and slide.dilation > 1:
                decline_below(slide.dilation, [n], "a window could step over the whole input")
        windows = Windows(input, sizes)
        taps = [_inner_taps(slide, windows.axis(dim)) for dim, slide in enumerate(slides)]
        values = windows.gather(taps)
        best, tap = _largest(values)
        if not indices:
            return windows.wrap(best)
        flat = windows.rows(taps, None).gather(
            1, tap.reshape(tap.shape[0], math.prod(tap.shape[1:]))
        )
        return windows.wrap(best), windows.wrap(flat.view(tap.shape))

    return apply


def avg_pool(op: Op) -> Op:
    rank = _rank(op)

    def apply(
        input: BatchedNested,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        slides = _pool_slides(rank, kernel_size, stride, padding, 1)
        sizes = slide_over(input, slides, ceil_mode)
        extra = [] if divisor_override is None else [divisor_override]
        if extra and (type(divisor_override) is not int or not divisor_override):
            raise Decline("the divisor is invalid or differs between examples")
        steps = [slide.stride for slide in slides]

        def call(x: Tensor) -> Tensor:
            return op(x, kernel_size, steps, padding, ceil_mode, count_include_pad, *extra)

        if not any_ragged(sizes):
            return in_one_call(call, input, rank)
        if prefers_separate_calls(input, sizes, math.prod(slide.width for slide in slides)):
            return separately(call, [input], ragged_dims_in((*input.dims[:-rank], *sizes)))
        _require_float(input)
        if rank == 3:  # torch does not count the padding here
            require_nonempty([n - (slide.width - 1) for slide, n in zip(slides, input.dims[-3:])])
        windows = Windows(input, sizes)
        axes = [windows.axis(dim) for dim in range(rank)]
        padded = ceil_mode or any(slide.before for slide in slides)
        taps = list(map(Slide.padded_taps if padded else Slide.taps, slides, axes))
        total = at_least_float(windows.gather(taps, padded)).sum(1)
        divisor: Any = divisor_override or math.prod(slide.width for slide in slides)
        if padded and not divisor_override:
            counted = [
                slide.taps(axis) < axis.n_in + slide.after if count_include_pad else table >= 0
                for slide, axis, table in zip(slides, axes, taps)
            ]
            counts = windows.combine(torch.mul, [c.sum(1, keepdim=True) for c in counted])
            divisor = as_column(counts.squeeze(1), total.ndim)
        return windows.wrap((total / divisor).to(input.dtype))

    return apply


def lp_pool(op: Op) -> Op:
    rank = _rank(op)
    average = getattr(F, f"avg_pool{rank}d")

    def apply(
        input: Tensor, norm_type: Any, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
    ) -> Tensor:
        if type(norm_type) not in (int, float) or norm_type == 0 or math.isinf(norm_type):
            raise Decline("the exponent is not a finite, non-zero number")
        count = math.prod(per_dim(kernel_size, rank))
        mean = average(input.pow(norm_type), kernel_size, stride, 0, ceil_mode)
        # An all-zero window gets a zero gradient through relu, where the root's would be infinite.
        return (mean.sign() * mean.abs().relu() * count).pow(1 / norm_type)

    return apply


def _adaptive_sizes(x: Tensor, output_size: Any, rank: int) -> list[Any]:
    given = output_size if isinstance(output_size, (tuple, list)) else [output_size] * rank
    if x.ndim - rank not in (1, 2) or (rank == 1 and given[0] is None):
        raise Decline("the input or the output size is invalid")
    dims = shape_of(x)
    sizes = [n if m is None else as_size(m) for m, n in zip(given, dims[-rank:], strict=True)]
    require_nonempty([*dims[-rank - 1 :], *sizes])
    return sizes


def _adaptive_spans(windows: Windows) -> Spans:
    axes = [windows.axis(dim) for dim in range(len(windows.out))]
    firsts = [a.place * a.n_in // a.n_out for a in axes]
    lasts = [((a.place + 1) * a.n_in - 1) // a.n_out for a in axes]
    return windows.spans(firsts, [last - first + 1 for first, last in zip(firsts, lasts)])


def _pool_adaptively(pool: Op, x: Tensor, sizes: Sequence[Any]) -> Any:
    """Pool with torch's own op, in one call or a call per example. None if gathering is better."""
    rank, dims = len(sizes), shape_of(x)
    if type(x) is BatchedNested and not any_ragged([*dims[-rank:], *sizes]):
        return in_one_call(lambda t: pool(t, sizes), x, rank)
    cost = thresholds_for(x.device).varying_window_cost
    if prefers_separate_calls(x, dims[-rank:], cost) or prefers_separate_calls(x, sizes, cost):
        return separately(
            lambda t, *out: pool(t, out), [x, *sizes], ragged_dims_in((*dims[:-rank], *sizes))
        )
    _require_float(x)
    return None


def adaptive_average(x: Tensor, output_size: Any, rank: int) -> Tensor:
    sizes = _adaptive_sizes(x, output_size, rank)
    if any_ragged(shape_of(x)[-rank:]) and all(type(n) is not Size and n == 1 for n in sizes):
        _require_float(x)
        return x.mean(list(range(-rank, 0)), keepdim=True)
    pool = getattr(F, f"adaptive_avg_pool{rank}d")
    if (out := _pool_adaptively(pool, x, sizes)) is not None:
        return out
    windows = Windows(x, sizes)
    spans = _adaptive_spans(windows)
    return windows.wrap(
        kernels.segment_mean(spans.values, spans.partition.offsets(x.device)).to(x.dtype)
    )


def adaptive_avg_pool(op: Op) -> Op:
    return lambda input, output_size: adaptive_average(input, output_size, _rank(op))


def adaptive_max_pool(op: Op) -> Op:
    rank = _rank(op)
    always_indices = op.__name__.endswith("indices") or op is torch.adaptive_max_pool1d
    pool = getattr(F, f"adaptive_max_pool{rank}d")

    def apply(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        sizes, indices = _adaptive_sizes(input, output_size, rank), always_indices or return_indices
        if (out := _pool_adaptively(lambda t, n: pool(t, n, indices), input, sizes)) is not None:
            return out
        windows, device = Windows(input, sizes), input.device
        spans = _adaptive_spans(windows)
        values, offsets = spans.values.detach(), spans.partition.offsets(device)
        # Torch takes the first of equal maxima, but the last NaN.
        places = as_column(spans.partition.positions(device), values.ndim)
        nan = kernels.segment_amax(places.where(values.isnan(), -1), offsets)
        best = nan.where(nan >= 0, kernels.segment_max(values, offsets)[1])
        best = best + as_column(offsets[:-1], best.ndim)
        out = windows.wrap(spans.values.gather(0, best).to(input.dtype))
        return (out, windows.wrap(take(spans.flat, best))) if indices else out

    return apply


def _op_names(*patterns: str) -> str:
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))


family(max_pool, _op_names("F.max_pool{}d", "F.max_pool{}d_with_indices", "torch.max_pool{}d"))
family(max_pool, "torch.max_pool1d_with_indices")
family(avg_pool, _op_names("F.avg_pool{}d"))
family(lp_pool, _op_names("F.lp_pool{}d"))
family(adaptive_avg_pool, _op_names("F.adaptive_avg_pool{}d"))
family(
    adaptive_max_pool, _op_names("F.adaptive_max_pool{}d", "F.adaptive_max_pool{}d_with_indices")
)
family(adaptive_max_pool, "torch.adaptive_max_pool1d")
