"""Ops that mix values along one dim and keep the shape: softmax and the cumulative ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nestvmap import kernels
from nestvmap.batching.layout import Lines, batched
from nestvmap.batching.registry import Op, family, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.tensor import BatchedNested
from nestvmap.batching.toolkit.dtypes import accumulation_dtype, cast, is_inexact
from nestvmap.batching.toolkit.lines import doublings, on_padded
from nestvmap.kernels.reference import as_column


def along_fixed(op: Op, x: BatchedNested, dim: int, **options: Any) -> Any:
    """Apply `op(tensor, dim)`, which keeps the rank, along a fixed dim of the packed buffer."""
    if x.ndim:
        out = op(x.packed, x.physical(dim), **options)
        return x.like(out) if isinstance(out, Tensor) else type(out)(map(x.like, out))
    out = op(x.packed.unsqueeze(1), 1, **options)
    if isinstance(out, Tensor):
        return x.like(out.squeeze(1))
    return type(out)([x.like(part.squeeze(1)) for part in out])


def softmax_rule(log: bool) -> Callable[..., BatchedNested]:
    op = torch.log_softmax if log else torch.softmax

    def apply(input: BatchedNested, dim: int, dtype: Any = None) -> BatchedNested:
        dim = input.wrap_dim(dim)
        if dim not in input.axes:
            return along_fixed(op, input, dim, dtype=dtype)
        if not (dtype or input.dtype).is_floating_point:
            raise Decline("softmax needs floats")
        lines = Lines(cast(input, dtype), [dim])
        kernel = kernels.segment_log_softmax if log else kernels.segment_softmax
        return lines.along(kernel(lines.packed, lines.offsets))

    return apply


softmax = rule("softmax special.softmax", keeps_order=True)(softmax_rule(log=False))
log_softmax = rule("log_softmax special.log_softmax", keeps_order=True)(softmax_rule(log=True))


def functional(op: Op) -> Op:
    normalize = log_softmax if op.__name__ == "log_softmax" else softmax

    def apply(input: Any, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Any:
        if dim is None:  # torch's deprecated guess
            dim = 0 if input.ndim in (0, 1, 3) else 1
        return normalize(-input if op.__name__ == "softmin" else input, dim, dtype)

    return apply


family(functional, "F.softmax F.log_softmax F.softmin", keeps_order=True)


@rule("cumsum", keeps_order=True)
def cumsum(input: BatchedNested, dim: int, *, dtype: Any = None) -> BatchedNested:
    dim = input.wrap_dim(dim)
    if dim not in input.axes:
        return along_fixed(torch.cumsum, input, dim, dtype=dtype)
    if dtype == torch.bool:
        raise Decline("booleans cannot be summed")
    x = cast(input, dtype)
    lines = Lines(x if is_inexact(x.dtype) else cast(x, torch.int64), [dim])
    return cast(lines.along(kernels.segment_cumsum(lines.packed, lines.offsets)), dtype)


@rule("cumprod", keeps_order=True)
def cumprod(input: BatchedNested, dim: int, *, dtype: Any = None) -> Tensor:
    dim = input.wrap_dim(dim)
    if dim not in input.axes:
        return along_fixed(torch.cumprod, input, dim, dtype=dtype)
    if input.run.traced:  # torch's backward needs a known length
        return _doubling_product(input, dim, dtype)
    # Reversed, so that the padding comes first: after an infinity it would spoil the gradient.
    lines = Lines(batched(input.flip(dim)), [dim])
    op = lambda block: [block.flip(1).cumprod(1, dtype=dtype).flip(1)]
    return lines.along(*on_padded(lines, 1, op)).flip(dim)


def _doubling_product(x: BatchedNested, dim: int, dtype: Any) -> BatchedNested:
    dtype = dtype or (x.dtype if is_inexact(x.dtype) else torch.int64)
    lines = Lines(cast(cast(x, dtype), accumulation_dtype(dtype)), [dim])
    out, at = lines.packed, lines.partition.positions(x.device)
    rows = torch.arange(out.shape[0], device=x.device)
    for step in (2**k for k in range(doublings(x.dims[dim]))):
        earlier = out.index_select(0, (rows - step).clamp_min(0))
        out = out * earlier.where(as_column(at >= step, out.ndim), 1)
    return lines.along(out.to(dtype))


@rule("logcumsumexp", keeps_order=True)
def logcumsumexp(input: BatchedNested, dim: int) -> Tensor:
    dim = input.wrap_dim(dim)
    if dim not in input.axes:
        return along_fixed(torch.logcumsumexp, input, dim)
    lines = Lines(input, [dim])
    return lines.along(*on_padded(lines, 0, lambda block: [block.logcumsumexp(1)]))


def running_extreme(op: Op) -> Op:
    largest, result = op.__name__ == "cummax", getattr(torch.return_types, op.__name__)

    def apply(input: BatchedNested, dim: int) -> Any:
        dim = input.wrap_dim(dim)
        if dim not in input.axes:
            return along_fixed(op, input, dim)
        lines = Lines(input, [dim])
        if not input.run.traced:
            return result([lines.along(t) for t in on_padded(lines, 0, lambda block: op(block, 1))])
        # One scan over all rows, of ranks that are lifted so that each line beats those before it.
        plain, owners = lines.packed.detach(), lines.partition.owners(input.device)
        keys = plain if largest else -plain if plain.is_floating_point() else ~plain
        ranks = keys.argsort(dim=0, stable=True).argsort(dim=0)
        rows = (ranks + as_column(owners, ranks.ndim) * ranks.shape[0]).cummax(0).indices
        index = rows - as_column(lines.offsets.index_select(0, owners), rows.ndim)
        return result([lines.along(lines.packed.gather(0, rows)), lines.along(index)])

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
