"""Ops that mix values along one dim and keep the shape: softmax and the cumulative ops."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from nestvmap import kernels
from nestvmap._compat import _torch
from nestvmap.batching.layout import Lines, batched
from nestvmap.batching.plan import like, planned
from nestvmap.batching.registry import Alias, Op, family, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.tensor import BatchedNested
from nestvmap.batching.toolkit.dtypes import accumulation_dtype, cast, is_inexact
from nestvmap.batching.toolkit.gradients import may_be_differentiated
from nestvmap.batching.toolkit.lines import along_each, doublings, on_padded
from nestvmap.kernels.reference import as_column
from nestvmap.kernels.segment import segment_arg_scan, segment_scan


@planned
def along_fixed(op: Op, x: BatchedNested, dim: int, **options: Any) -> Any:
    """Apply `op(tensor, dim)`, which keeps the rank, along a fixed dim of the packed buffer."""
    if x.ndim:
        return like(x, partial(op, **options), x.physical(dim))
    out = op(x.packed.unsqueeze(1), 1, **options)
    if isinstance(out, Tensor):
        return x.like(out.squeeze(1))
    return type(out)([x.like(part.squeeze(1)) for part in out])


def _by_example(packed: Tensor, kernel: Op, n: Size) -> Tensor:
    return kernel(packed, n.partition.offsets(packed.device))


def softmax_rule(log: bool) -> planned[...]:
    op = torch.log_softmax if log else torch.softmax
    kernel = kernels.segment_log_softmax if log else kernels.segment_softmax

    @planned
    def apply(input: BatchedNested, dim: int, dtype: Any = None) -> Any:
        dim = input.wrap_dim(dim)
        if dim not in input.axes:
            return along_fixed.decide(op, input, dim, dtype=dtype)
        if not (dtype or input.dtype).is_floating_point:
            raise Decline("softmax needs floats")
        if len(input.axes) == 1:
            return like(cast(input, dtype), _by_example, kernel, input.dims[dim])
        if (out := along_each(lambda t: op(t, dim, dtype=dtype), input)) is not None:
            return out
        lines = Lines(cast(input, dtype), [dim])
        return lines.along(kernel(lines.packed, lines.offsets))

    return apply


softmax, log_softmax = softmax_rule(log=False), softmax_rule(log=True)
rule("softmax special.softmax", alias=Alias.NEW, keeps_order=True)(softmax)
rule("log_softmax special.log_softmax", alias=Alias.NEW, keeps_order=True)(log_softmax)


def functional(op: Op) -> Op:
    normalize = log_softmax if op.__name__ == "log_softmax" else softmax

    @planned
    def apply(input: Any, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Any:
        if dim is None:  # torch's deprecated guess
            dim = 0 if input.ndim in (0, 1, 3) else 1
        return normalize.decide(-input if op.__name__ == "softmin" else input, dim, dtype)

    return apply


family(functional, "F.softmax F.log_softmax F.softmin", alias=Alias.NEW, keeps_order=True)


@rule("cumsum", keeps_order=True)
@planned
def cumsum(input: BatchedNested, dim: int, *, dtype: Any = None) -> Any:
    dim = input.wrap_dim(dim)
    if dim not in input.axes:
        return along_fixed.decide(torch.cumsum, input, dim, dtype=dtype)
    if dtype == torch.bool:
        raise Decline("booleans cannot be summed")
    if (out := along_each(lambda t: t.cumsum(dim, dtype=dtype), input)) is not None:
        return out
    x = cast(input, dtype)
    lines = Lines(x if is_inexact(x.dtype) else cast(x, torch.int64), [dim])
    return cast(lines.along(kernels.segment_cumsum(lines.packed, lines.offsets)), dtype)


@rule("cumprod", keeps_order=True)
def cumprod(input: BatchedNested, dim: int, *, dtype: Any = None) -> Tensor:
    dim = input.wrap_dim(dim)
    if dim not in input.axes:
        return along_fixed(torch.cumprod, input, dim, dtype=dtype)
    dtype = dtype or (input.dtype if is_inexact(input.dtype) else torch.int64)
    if dtype == torch.bool:
        raise Decline("booleans cannot be multiplied")
    if (out := along_each(lambda t: t.cumprod(dim, dtype=dtype), input)) is not None:
        return out
    x = cast(input, dtype)
    lines = Lines(x, [dim])
    if not may_be_differentiated(x.packed):
        return lines.along(segment_scan(lines.packed, lines.offsets, "cumprod"))
    if x.run.traced:  # torch's backward needs a known length
        return _doubling_product(x, dim)
    if x.packed.is_cpu and not _torch.functorch_active():
        (out,) = on_padded(lines, 1, lambda block: [block.cumprod(1, dtype=dtype)])
        if out.detach().sum().isfinite():
            return lines.along(out)
    # Reversed, so that the padding comes first: after an infinity it would spoil the gradient.
    lines = Lines(batched(x.flip(dim)), [dim])
    op = lambda block: [block.flip(1).cumprod(1, dtype=dtype).flip(1)]
    return lines.along(*on_padded(lines, 1, op)).flip(dim)


def _doubling_product(x: BatchedNested, dim: int) -> BatchedNested:
    lines = Lines(cast(x, accumulation_dtype(x.dtype)), [dim])
    out, at = lines.packed, lines.partition.positions(x.device)
    rows = torch.arange(out.shape[0], device=x.device)
    for step in (2**k for k in range(doublings(x.dims[dim]))):
        earlier = out.index_select(0, (rows - step).clamp_min(0))
        out = out * earlier.where(as_column(at >= step, out.ndim), 1)
    return lines.along(out.to(x.dtype))


@rule("logcumsumexp", keeps_order=True)
def logcumsumexp(input: BatchedNested, dim: int) -> Tensor:
    dim = input.wrap_dim(dim)
    if dim not in input.axes:
        return along_fixed(torch.logcumsumexp, input, dim)
    if (out := along_each(lambda t: t.logcumsumexp(dim), input)) is not None:
        return out
    lines = Lines(input, [dim])
    if input.dtype.is_floating_point and not may_be_differentiated(input.packed):
        return lines.along(segment_scan(lines.packed, lines.offsets, "logcumsumexp"))
    return lines.along(*on_padded(lines, 0, lambda block: [block.logcumsumexp(1)]))


def running_extreme(op: Op) -> Op:
    largest, result = op.__name__ == "cummax", getattr(torch.return_types, op.__name__)

    def apply(input: BatchedNested, dim: int) -> Any:
        dim = input.wrap_dim(dim)
        if dim not in input.axes:
            return along_fixed(op, input, dim)
        if (out := along_each(lambda t: op(t, dim), input)) is not None:
            return result(out)
        lines = Lines(input, [dim])
        if input.dtype.is_complex:
            raise Decline("complex numbers have no order")
        return result(
            list(map(lines.along, segment_arg_scan(lines.packed, lines.offsets, largest)))
        )

    return apply


family(running_extreme, "cummax cummin", keeps_order=True)


@rule("F.glu")
def glu(input: BatchedNested, dim: int = -1) -> Tensor:
    dim = input.wrap_dim(dim)
    n = input.dims[dim]
    if type(n) is not Size:
        return along_fixed(torch.nn.functional.glu, input, dim)
    input.run.require(n.values % 2 == 0, "the length is odd")
    if not input.dtype.is_floating_point:
        raise Decline("glu needs floats")
    half = n // 2
    return input.narrow(dim, 0, half) * input.narrow(dim, half, half).sigmoid()
