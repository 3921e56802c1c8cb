"""Convolutions: gather the windows and multiply, or multiply and add the windows up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap.batching.arithmetic import product
from nestvmap.batching.layout import agree, as_size, batched
from nestvmap.batching.registry import Alias, Op, family, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import require_same
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap
from nestvmap.batching.toolkit.checks import decline_below, require_nonempty
from nestvmap.batching.toolkit.dims import any_ragged, ragged_dims_in, shape_of
from nestvmap.batching.toolkit.dtypes import is_inexact
from nestvmap.batching.toolkit.per_example import separately
from nestvmap.batching.toolkit.windows import (
    Slide,
    Windows,
    in_one_call,
    patches,
    per_dim,
    prefers_separate_calls,
    reserve_output,
    slide_over,
)
from nestvmap.kernels.reference import at_least_float
from nestvmap.kernels.thresholds import thresholds_for


def _require_inexact(x: Tensor) -> None:
    if not is_inexact(x.dtype):
        raise Decline("the input holds integers")


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, rank: int, outputs: Any) -> None:
    if weight.ndim != rank + 2 or x.ndim - rank not in (1, 2):
        raise Decline("an operand has the wrong number of dims")
    if any_ragged(shape_of(weight)[2:]):
        raise Decline("the kernel's size differs between examples")
    _require_inexact(x)
    if any(t is not None and t.dtype != x.dtype for t in (weight, bias)):
        raise Decline("the dtypes differ")
    require_nonempty(shape_of(weight))
    if bias is not None:
        (length,) = shape_of(bias)
        require_same(length, outputs)


def _add_bias(out: Tensor, bias: Tensor | None, rank: int) -> Tensor:
    return out if bias is None else out + bias.reshape(-1, *[1] * rank)


def _times(n: Any, groups: int) -> Any:
    return n if groups == 1 else n * groups


def _slides(kernel: Sequence[int], stride: Any, padding: Any, dilation: Any) -> list[Slide]:
    named = isinstance(padding, str)
    slides = Slide.all(len(kernel), [*map(int, kernel)], stride, dilation, 0 if named else padding)
    if not named or padding == "valid":
        return slides
    if padding != "same" or any(slide.stride > 1 for slide in slides):
        raise Decline("the padding is invalid")
    return [s._replace(before=(s.reach - 1) // 2, after=s.reach // 2) for s in slides]


def _is_plain(x: Tensor, weight: Tensor, rank: int) -> bool:
    """Whether only the batch dim of `x` is ragged, if any, and the weight is shared."""
    if is_batched(weight) or type(x) is not BatchedNested:
        return False
    return x.ndim - rank in (1, 2) and not any_ragged(x.dims[-rank - 1 :])


def _leave_dense_to_torch(*operands: Tensor | None) -> None:
    if not any(type(t) is BatchedNested and t.axes for t in operands):
        raise Decline("torch's own rule makes this one grouped convolution")


def convolution(op: Op) -> Op:
    rank = int(op.__name__[-2])

    def apply(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
    ) -> Tensor:
        kernel = shape_of(weight)
        _check(input, weight, bias, rank, kernel[0])
        slides, (groups,) = _slides(kernel[2:], stride, padding, dilation), per_dim(groups, 1)

        def call(x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
            return op(x, w, b, stride, padding, dilation, groups)

        shared_bias, own_bias = (None, bias) if is_batched(bias) else (bias, None)
        if _is_plain(input, weight, rank):
            dims = shape_of(input)
            reserve_output(
                (*dims[: -rank - 1], kernel[0], *map(Slide.count, slides, dims[-rank:])), weight
            )
            out = in_one_call(lambda t: call(t, weight, shared_bias), batched(input), rank)
            return _add_bias(out, own_bias, rank)
        _leave_dense_to_torch(input, weight)
        x = batched(input)
        require_same(x.dims[-rank - 1], _times(kernel[1], groups))
        sizes, lead = slide_over(x, slides), (*x.dims[: -rank - 1], kernel[0])
        reserve_output((*lead, *sizes), weight)
        channel = x.ndim - rank - 1
        mixes_channels = groups == 1 and all(
            slide == (1, 1, slide.dilation, 0, 0) for slide in slides
        )
        if mixes_channels and not is_batched(weight) and channel not in x.axes:
            place = x.physical(channel)
            packed = F.linear(x.packed.movedim(place, -1), weight.flatten(1), shared_bias)
            return _add_bias(x.like(packed.movedim(-1, place)), own_bias, rank)
        if prefers_separate_calls(
            x, sizes, math.prod(kernel[2:]) / thresholds_for(x.device).convolution_calls
        ):
            return separately(call, (x, weight, bias), ragged_dims_in((*lead, *sizes)))
        windows, values = patches(x, slides, sizes)
        if is_batched(weight) or any_ragged(x.dims[-rank - 1 : -rank]):
            return _add_bias(_contract(windows, values, weight, groups), bias, rank)
        values = values.movedim(1, -2)  # (rows, [N,] taps, C)
        if groups == 1:
            # The two must agree in the order of taps and channels, so the smaller is copied.
            if not x.run.traced and values.numel() < weight.numel():
                packed = F.linear(values.mT.flatten(-2), weight.flatten(1), shared_bias)
            else:
                packed = F.linear(values.flatten(-2), weight.flatten(2).mT.flatten(1), shared_bias)
            return _add_bias(windows.wrap(packed, lead), own_bias, rank)
        packed = _grouped(values, weight.flatten(2), groups)
        return _add_bias(windows.wrap(packed, lead), bias, rank)

    return apply


def _grouped(values: Tensor, weight: Tensor, groups: int) -> Tensor:
    """(..., taps, C) with (O, C / groups, taps) -> (..., O)."""
    if weight.shape[:2] == (groups, 1):  # depthwise: too thin for a matrix product
        return (
            (at_least_float(values) * at_least_float(weight[:, 0].T.contiguous()))
            .sum(-2)
            .to(values.dtype)
        )
    values, weight = values.unflatten(-1, (groups, -1)), weight.unflatten(0, (groups, -1))
    return torch.einsum("...kgc,gock->...go", values, weight).flatten(-2)


def _taps_last(windows: Windows, values: Tensor) -> Tensor:
    """Gathered windows as a per-example (*lead, taps, *out)."""
    return windows.wrap(values.movedim(1, -1), (*windows.lead, values.shape[1]))


def _contract(windows: Windows, values: Tensor, weight: Tensor, groups: int) -> Tensor:
    """The product with a weight of each example's own, whose channels may be ragged."""
    n, places = "n"[: len(windows.lead) - 1], "xyz"[: len(windows.out)]
    x, weight = _taps_last(windows, values), weight.flatten(2)
    if groups == 1:
        return torch.einsum(f"{n}ck{places},ock->{n}o{places}", x, weight)
    x, weight = x.unflatten(len(n), (groups, -1)), weight.unflatten(0, (groups, -1))
    out = torch.einsum(f"{n}gck{places},gock->{n}go{places}", x, weight)
    return out.flatten(len(n), len(n) + 1)


def _overlap_add(columns: Tensor, slides: Sequence[Slide], sizes: Sequence[Any]) -> BatchedNested:
    """The transpose of `patches`: (*lead, taps, *windows) added up into (*lead, *sizes)."""
    result = Windows(columns, sizes)
    windows = result.inverse()
    taps = [slide.padded_taps(windows.axis(dim)) for dim, slide in enumerate(slides)]
    values = at_least_float(agree(result.source, windows.grid)).movedim(-1, 1).flatten(0, 1)
    total = values.new_zeros(result.grid.total + 1, *values.shape[1:])
    packed = total.index_add(0, windows.padded_rows(taps).flatten(), values)[1:]
    return result.wrap(packed.to(columns.dtype), result.lead[:-1])


def transposed(op: Op) -> Op:
    rank = int(op.__name__[-2])

    def apply(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: Any = 1,
        dilation: Any = 1,
    ) -> Tensor:
        kernel, (groups,) = shape_of(weight), per_dim(groups, 1)
        outputs = _times(kernel[1], groups)
        _check(input, weight, bias, rank, outputs)
        slides = Slide.all(rank, [*map(int, kernel[2:])], stride, dilation, padding)
        extras = per_dim(output_padding, rank, least=0)

        def call(x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
            return op(x, w, b, stride, padding, output_padding, groups, dilation)

        first = input.ndim - rank - 1
        sizes = [
            n * s.stride + (s.reach + extra - s.stride - 2 * s.before)
            for n, s, extra in zip(shape_of(input)[-rank:], slides, extras)
        ]
        require_nonempty(sizes)
        reserve_output((*shape_of(input)[:first], outputs, *sizes), weight)
        if _is_plain(input, weight, rank):
            shared_bias, own_bias = (None, bias) if is_batched(bias) else (bias, None)
            out = in_one_call(lambda t: call(t, weight, shared_bias), batched(input), rank)
            return _add_bias(out, own_bias, rank)
        _leave_dense_to_torch(input, weight)
        if any(extra >= max(s.stride, s.dilation) for s, extra in zip(slides, extras)):
            raise Decline("the output padding is too large")
        x = batched(input)
        require_same(x.dims[first], kernel[0])
        require_nonempty(x.dims[first:])
        if prefers_separate_calls(
            x, x.dims[-rank:], math.prod(kernel[2:]) / thresholds_for(x.device).convolution_calls
        ):
            return separately(
                call, (x, weight, bias), ragged_dims_in((*x.dims[:first], outputs, *sizes))
            )
        n, places, weight = "n"[:first], "xyz"[:rank], weight.flatten(2)
        if groups == 1:
            columns = torch.einsum(f"{n}c{places},cok->{n}ok{places}", x, weight)
        else:
            split = x.unflatten(first, (groups, -1)), weight.unflatten(0, (groups, -1))
            columns = torch.einsum(f"{n}gc{places},gcok->{n}gok{places}", *split)
            columns = columns.flatten(first, first + 1)
        return _add_bias(_overlap_add(columns, slides, sizes), bias, rank)

    return apply


family(convolution, "torch.conv1d torch.conv2d torch.conv3d", alias=Alias.NEW)
family(transposed, "torch.conv_transpose1d torch.conv_transpose2d torch.conv_transpose3d")


@rule("F.unfold")
def unfold(
    input: BatchedNested, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    _require_inexact(input)
    slides = Slide.all(2, kernel_size, stride, dilation, padding)
    sizes = slide_over(input, slides)
    if not any_ragged(input.dims[-3:]):
        out = F.unfold(input.packed.flatten(0, -4), kernel_size, dilation, padding, stride)
        dims = (*input.dims[:-3], *out.shape[1:])
        return wrap(input.run, out.unflatten(0, input.packed.shape[:-3]), dims, input.axes)
    if prefers_separate_calls(input, sizes, slides[0].width * slides[1].width):
        call = lambda x: F.unfold(x, kernel_size, dilation, padding, stride)
        return separately(call, [input], ragged_dims_in((*input.dims[:-2], product(sizes))))
    return _taps_last(*patches(input, slides, sizes)).flatten(-2).flatten(-3, -2)


@rule("F.fold")
def fold(
    input: Tensor,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Tensor:
    _require_inexact(input)
    slides = Slide.all(2, kernel_size, stride, dilation, padding)
    given = output_size if isinstance(output_size, (tuple, list)) else [output_size] * 2
    sizes = [as_size(n) for n in given]
    counts = [slide.count(n) for slide, n in zip(slides, sizes, strict=True)]
    if input.ndim not in (2, 3):
        raise Decline("the input has the wrong number of dims")
    require_nonempty([shape_of(input)[-2], *sizes, *counts])
    taps = slides[0].width * slides[1].width
    if any_ragged(sizes) and prefers_separate_calls(input, shape_of(input)[-1:], taps / 2):
        call = lambda x, *size: F.fold(x, size, kernel_size, dilation, padding, stride)
        return separately(call, [input, *sizes], ragged_dims_in((*shape_of(input)[:-1], *sizes)))
    columns = batched(input).unflatten(-2, (-1, taps))
    return _overlap_add(columns.unflatten(-1, counts), slides, sizes)


@rule("pixel_shuffle")
def pixel_shuffle(input: BatchedNested, upscale_factor: int) -> Tensor:
    (r,) = per_dim(upscale_factor, 1)
    if not any_ragged(input.dims[-3:]) and input.ndim >= 3:
        return input.like(torch.pixel_shuffle(input.packed, r))
    if input.ndim >= 3 and prefers_separate_calls(input, input.dims[-2:], 4 * r * r):
        return separately(torch.pixel_shuffle, [input, r], ragged_dims_in(input.dims))
    x = input.unflatten(-3, (-1, r, r)).movedim((-4, -3), (-3, -1))  # (C, H, r, W, r)
    return x.flatten(-2).flatten(-3, -2)


@rule("pixel_unshuffle")
def pixel_unshuffle(input: BatchedNested, downscale_factor: int) -> Tensor:
    (r,) = per_dim(downscale_factor, 1)
    decline_below(1, input.dims, "torch leaves the shape of an empty tensor as it is")
    if not any_ragged(input.dims[-3:]) and input.ndim >= 3:
        return input.like(torch.pixel_unshuffle(input.packed, r))
    if input.ndim >= 3 and prefers_separate_calls(input, input.dims[-2:], 4):
        return separately(torch.pixel_unshuffle, [input, r], ragged_dims_in(input.dims))
    x = input.unflatten(-1, (-1, r)).unflatten(-3, (-1, r))
    return x.movedim((-3, -1), (-4, -3)).flatten(-5, -3)
