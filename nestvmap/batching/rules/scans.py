"""Ops that mix values along one dim and keep the shape: softmax and the cumulative ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nestvmap import kernels
from nestvmap.batching.layout import Lines
from nestvmap.batching.registry import Op, family, rule
from nestvmap.batching.rules.along import cast, is_inexact, on_padded
from nestvmap.batching.signals import Decline
from nestvmap.batching.tensor import BatchedNested


def along_fixed(op: Op, x: BatchedNested, dim: int, **options: Any) -> Any:
    if x.ndim:
        out = op(x.packed, x.physical(dim), **options)
        return x.like(out) if isinstance(out, Tensor) else type(out)(map(x.like, out))
    out = op(x.packed.unsqueeze(1), 1, **options)
    if isinstance(out, Tensor):
        return x.like(out.squeeze(1))
    return type(out)([x.like(part.squeeze(1)) for part in out])


def normalized(log: bool) -> Callable[..., BatchedNested]:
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


softmax = rule("softmax special.softmax", keeps_order=True)(normalized(log=False))
log_softmax = rule("log_softmax special.log_softmax", keeps_order=True)(normalized(log=True))


def functional(op: Op) -> Op:
    normalize = log_softmax if op.__name__ == "log_softmax" else softmax

    def apply(input: Any, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Any:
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


def scan(op: Op) -> Op:
    """Rule for a cumulative op with no kernel. What follows a line cannot change its results."""
    fill = int(op.__name__ == "cumprod")

    def apply(input: BatchedNested, dim: int, **options: Any) -> Any:
        dim = input.wrap_dim(dim)
        if dim not in input.axes:
            return along_fixed(op, input, dim, **options)
        lines = Lines(input, [dim])
        if op.__name__ in ("cummax", "cummin"):
            parts = on_padded(lines, fill, lambda block: op(block, 1))
            return getattr(torch.return_types, op.__name__)([lines.along(p) for p in parts])
        return lines.along(*on_padded(lines, fill, lambda block: [op(block, 1, **options)]))

    return apply


family(scan, "cumprod cummax cummin logcumsumexp", keeps_order=True)
