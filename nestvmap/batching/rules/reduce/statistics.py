"""Variance and covariance."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.arithmetic import larger, product
from nestvmap.batching.layout import batched
from nestvmap.batching.plan import planned
from nestvmap.batching.registry import Op, decomposition, family
from nestvmap.batching.rules.reduce.reductions import over_fixed
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import require_same
from nestvmap.batching.tensor import BatchedNested
from nestvmap.batching.toolkit.checks import decline_below, require_shared
from nestvmap.batching.toolkit.dims import all_fixed, reduced_dims
from nestvmap.batching.toolkit.dtypes import is_inexact
from nestvmap.batching.toolkit.lines import (
    along_each,
    lines_of,
)
from nestvmap.kernels.segment import segment_variance


def variance_rule(op: Op) -> Op:
    name = op.__name__
    dense_op = getattr(torch, name)

    @planned
    def apply(
        input: BatchedNested,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Any = None,
    ) -> Any:
        if type(dim) is bool:
            dim, unbiased = None, dim
        require_shared(unbiased, correction)
        correction = int(unbiased) if correction is None else correction
        dims = reduced_dims(input, dim)
        if all_fixed(input, dims):
            return over_fixed.decide(dense_op, input, dims, keepdim, correction=correction)
        if not is_inexact(input.dtype):
            raise Decline("the input is not floating point")
        each = lambda t: dense_op(t, dims, correction=correction, keepdim=keepdim)
        if (out := along_each(each, input, dims, keepdim)) is not None:
            return out
        lines, count = lines_of(input, dims), product(input.dims[d] for d in dims)
        if correction > 1 and not count.guard_at_least(math.floor(correction) + 1):
            # There torch's gradient does not follow its values.
            spare = (count.values == 0) | (count.values > correction)
            input.run.decline_unless(spare, "the correction reaches a length")
        out, mean = segment_variance(lines.packed, lines.offsets, correction, name[:3] == "std")
        if name.endswith("mean") and input.run.can_read(mean):
            # Torch's running mean turns it into NaN or not, depending on where it stands.
            input.run.decline_unless(~mean.isinf(), "a value is infinite")
        if name.endswith("mean"):
            return lines.reduced(out, keepdim), lines.reduced(mean, keepdim)
        return lines.reduced(out, keepdim)

    return apply


family(variance_rule, "var std var_mean std_mean")


def _checked_weights(weights: Tensor, x: Tensor, floating: bool) -> Tensor:
    kind = weights.dtype
    if (
        weights.ndim != 1
        or kind.is_floating_point != floating
        or kind.is_complex
        or kind == torch.bool
    ):
        raise Decline("the weights have the wrong rank or dtype")
    require_same(weights.shape[0], x.shape[1])
    _require(weights >= 0, "a weight is negative")
    return weights


def _require(condition: Tensor, reason: str) -> None:
    each = batched(condition)
    each.run.require(each.packed, reason)


@decomposition("cov")
def cov(
    input: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None
) -> Tensor:
    if input.ndim > 2 or input.dtype == torch.bool:
        raise Decline("the input is not a matrix of numbers")
    x = input if input.ndim == 2 else input.reshape(1, input.numel())
    if fweights is None and aweights is None:
        centred = x - x.sum(1, keepdim=True) / x.shape[1]
        weighted, freedom = centred, larger(x.shape[1] - correction, 0)
    else:
        w: Any = 1 if fweights is None else _checked_weights(fweights, x, False)
        w = w if aweights is None else w * _checked_weights(aweights, x, True)
        total = w.sum()
        _require(total != 0, "the weights sum to zero")
        centred = x - (x * w).sum(1, keepdim=True) / total
        scale = 1 if aweights is None else (w * aweights).sum() / total
        freedom = (total - correction * scale).clamp_min(0)
        decline_below(2, [x.shape[1]], "torch has special cases for one weighted observation")
        weighted = centred * w
    return ((centred @ weighted.T.conj()) / freedom).squeeze()


@decomposition("corrcoef")
def corrcoef(input: Tensor) -> Tensor:
    if input.dtype.is_complex:
        raise Decline("the input is complex")
    c = torch.cov(input)
    if not c.ndim:
        return c / c
    deviation = c.diagonal().sqrt()
    return (c / deviation[:, None] / deviation[None]).clamp(-1, 1)


@decomposition("trace")
def trace(input: Tensor) -> Tensor:
    if input.ndim != 2 or input.dtype in (torch.bool, torch.bfloat16, torch.float16):
        raise Decline("the input is not a matrix of a supported dtype")
    return input.diagonal().sum()
