"""Reductions, scans and copies along the rows of `values (T, *F)`, segment by segment."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor
from torch.types import Number

from nestvmap.kernels.kernel import Grads, Kernel, Needs
from nestvmap.kernels.reference import as_column, at_least_float, rows_at, rows_of_runs


def segment_sum(values: Tensor, offsets: Tensor) -> Tensor:
    """(T, *F) -> (B, *F)."""
    return _sum(values, offsets, False)


def segment_mean(values: Tensor, offsets: Tensor) -> Tensor:
    """(T, *F) -> (B, *F); NaN for an empty segment."""
    return _sum(values, offsets, True)


def segment_variance(
    values: Tensor, offsets: Tensor, correction: float, root: bool
) -> tuple[Tensor, Tensor]:
    """(T, *F) -> (B, *F) twice: `var_mean`, or `std_mean` if `root`."""
    return _variance(values, offsets, float(correction), root)


def segment_logsumexp(values: Tensor, offsets: Tensor) -> Tensor:
    """(T, *F) -> (B, *F); -inf for an empty segment."""
    return _logsumexp(values, offsets)


def segment_amax(values: Tensor, offsets: Tensor) -> Tensor:
    """(T, *F) -> (B, *F); ties share the gradient. Unspecified for an empty segment."""
    return _extreme(values, offsets, True)


def segment_amin(values: Tensor, offsets: Tensor) -> Tensor:
    """As `segment_amax`."""
    return _extreme(values, offsets, False)


def segment_max(values: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """(T, *F) -> (B, *F), and where in the segment it first occurs. Unspecified if empty."""
    return _arg_extreme(values, offsets, True)


def segment_min(values: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """As `segment_max`."""
    return _arg_extreme(values, offsets, False)


def segment_softmax(values: Tensor, offsets: Tensor) -> Tensor:
    """(T, *F) -> (T, *F)."""
    return _softmax(values, offsets, False)


def segment_log_softmax(values: Tensor, offsets: Tensor) -> Tensor:
    """(T, *F) -> (T, *F)."""
    return _softmax(values, offsets, True)


def segment_cumsum(values: Tensor, offsets: Tensor, reverse: bool = False) -> Tensor:
    """(T, *F) -> (T, *F); `reverse` runs from each segment's end."""
    return _cumsum(values, offsets, reverse)


def segment_scan(values: Tensor, offsets: Tensor, op: str) -> Tensor:
    """(T, *F) -> (T, *F), for "cumprod" or "logcumsumexp". It has no derivative."""
    return _scan(values.detach(), offsets, op)


def segment_arg_scan(values: Tensor, offsets: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """(T, *F) -> (T, *F) twice: the values and indices of `cummax` or `cummin`."""
    return _arg_scan(values, offsets, largest)


def segment_flip(values: Tensor, offsets: Tensor) -> Tensor:
    """(T, *F) -> (T, *F): each segment's rows in reverse."""
    return _flip(values, offsets)


def copy_runs(values: Tensor, starts: Tensor, offsets: Tensor, total: int) -> Tensor:
    """(R, *F) -> (total, *F): segment i is a copy of the rows from `starts[i]` on."""
    return _copy_runs(values, starts, offsets, total)


def segment_broadcast(values: Tensor, offsets: Tensor, total: int) -> Tensor:
    """(B, *F) -> (total, *F): each segment's value on every one of its rows."""
    return _broadcast(values, offsets, total)


def to_padded(values: Tensor, offsets: Tensor, length: int, fill: Number = 0) -> Tensor:
    """(T, *F) -> (B, length, *F). A longer segment is cut."""
    return _to_padded(values, offsets, length, fill)


def from_padded(padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    """(B, L, *F) -> (total, *F). A segment longer than L ends in zeros."""
    return _from_padded(padded, offsets, total)


def _per_segment(values: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    return values.new_empty(offsets.shape[0] - 1, *values.shape[1:])


def _like_values(values: Tensor, *options: Any) -> Tensor:
    return values.new_empty(values.shape)


def _sum_backward(needs: Needs, grad: Tensor, offsets: Tensor, total: int, mean: bool) -> Grads:
    if mean:
        grad = (at_least_float(grad) / as_column(offsets.diff().clamp(min=1), grad.ndim)).to(
            grad.dtype
        )
    return (segment_broadcast(grad, offsets, total),)


_sum = Kernel(
    "segment_sum(Tensor values, Tensor offsets, bool mean) -> Tensor",
    fake=_per_segment,
    keep=lambda needs, out, values, offsets, mean: (offsets, values.shape[0], mean),
    backward=_sum_backward,
)


def _variance_fake(values: Tensor, offsets: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    mean = _per_segment(values, offsets)
    return mean.new_empty(mean.shape, dtype=mean.dtype.to_real()), mean


def _variance_backward(needs: Needs, *args: Any) -> Grads:
    grad, grad_mean, out, mean, values = map(at_least_float, args[:5])
    (offsets, correction, root), total = args[5:], values.shape[0]
    lengths = as_column(offsets.diff(), grad.ndim)
    if root:  # a deviation of zero has no gradient
        flat = (out == 0) | (lengths == 0)
        grad = (grad / (2 * out.masked_fill(flat, 1))).masked_fill(flat, 0)
    slope = 2 * grad / (lengths.to(grad.dtype) - correction).clamp_min(0).where(lengths > 0, 1)
    centred = values - segment_broadcast(mean, offsets, total)
    level = segment_broadcast(grad_mean / lengths.clamp_min(1), offsets, total)
    return (level.addcmul(centred, segment_broadcast(slope, offsets, total)),)


_variance = Kernel(
    "segment_variance(Tensor values, Tensor offsets, float correction, bool root)"
    " -> (Tensor, Tensor)",
    outputs=2,
    fake=_variance_fake,
    keep=lambda needs, out, *args: (*out, *args),
    backward=_variance_backward,
)


def _logsumexp_backward(
    needs: Needs, grad: Tensor, out: Tensor, values: Tensor, offsets: Tensor
) -> Grads:
    weights = (values - segment_broadcast(out, offsets, values.shape[0])).exp()
    return (segment_broadcast(grad, offsets, values.shape[0]) * weights.conj(),)


_logsumexp = Kernel(
    "segment_logsumexp(Tensor values, Tensor offsets) -> Tensor",
    fake=_per_segment,
    keep=lambda needs, out, values, offsets: (out, values, offsets),
    backward=_logsumexp_backward,
)


def _extreme_backward(
    needs: Needs, grad: Tensor, out: Tensor, values: Tensor, offsets: Tensor
) -> Grads:
    share, total = at_least_float(grad), values.shape[0]
    ties = (values == segment_broadcast(out.detach(), offsets, total)).to(share.dtype)
    # As in torch, a NaN has no ties and a NaN gradient. An empty segment must not make one.
    count = segment_sum(ties, offsets) + as_column(offsets.diff() == 0, grad.ndim)
    return (segment_broadcast(share / count, offsets, total) * ties,)


_extreme = Kernel(
    "segment_extreme(Tensor values, Tensor offsets, bool largest) -> Tensor",
    fake=_per_segment,
    keep=lambda needs, out, values, offsets, largest: (out, values, offsets),
    backward=_extreme_backward,
)


def _arg_extreme_fake(values: Tensor, offsets: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    out = _per_segment(values, offsets)
    return out, offsets.new_empty(out.shape)


def _arg_extreme_backward(
    needs: Needs, grad: Tensor, index: Tensor, offsets: Tensor, total: int
) -> Grads:
    # Empty segments write to a spare row.
    rows = (as_column(offsets[:-1], index.ndim) + index).where(
        as_column(offsets.diff() > 0, index.ndim), total
    )
    return (grad.new_zeros(total + 1, *grad.shape[1:]).scatter(0, rows, grad).narrow(0, 0, total),)


_arg_extreme = Kernel(
    "segment_arg_extreme(Tensor values, Tensor offsets, bool largest) -> (Tensor, Tensor)",
    fake=_arg_extreme_fake,
    keep=lambda needs, out, values, offsets, largest: (out[1], offsets, values.shape[0]),
    backward=_arg_extreme_backward,
)


def _softmax_backward(needs: Needs, grad: Tensor, out: Tensor, offsets: Tensor, log: bool) -> Grads:
    grad, out = at_least_float(grad), at_least_float(out)
    total = segment_sum(grad if log else grad * out, offsets)
    total = segment_broadcast(total, offsets, out.shape[0])
    return (grad - out.exp() * total if log else out * (grad - total),)


_softmax = Kernel(
    "segment_softmax(Tensor values, Tensor offsets, bool log) -> Tensor",
    fake=_like_values,
    keep=lambda needs, out, values, offsets, log: (out, offsets, log),
    backward=_softmax_backward,
)

_cumsum = Kernel(
    "segment_cumsum(Tensor values, Tensor offsets, bool reverse) -> Tensor",
    fake=_like_values,
    keep=lambda needs, out, values, offsets, reverse: (offsets, not reverse),
    backward=lambda needs, grad, *kept: (segment_cumsum(grad, *kept),),
)

_flip = Kernel(
    "segment_flip(Tensor values, Tensor offsets) -> Tensor",
    fake=_like_values,
    keep=lambda needs, out, values, offsets: (offsets,),
    backward=lambda needs, grad, offsets: (segment_flip(grad, offsets),),
)

_scan = Kernel("segment_scan(Tensor values, Tensor offsets, str op) -> Tensor", fake=_like_values)


def _arg_scan_backward(needs: Needs, grad: Tensor, index: Tensor, offsets: Tensor) -> Grads:
    return (grad.new_zeros(grad.shape).scatter_add(0, rows_at(index, offsets), grad),)


_arg_scan = Kernel(
    "segment_arg_scan(Tensor values, Tensor offsets, bool largest) -> (Tensor, Tensor)",
    fake=lambda values, offsets, largest: (_like_values(values), offsets.new_empty(values.shape)),
    keep=lambda needs, out, values, offsets, largest: (out[1], offsets),
    backward=_arg_scan_backward,
)


def _copy_runs_backward(
    needs: Needs, grad: Tensor, rows: int, starts: Tensor, offsets: Tensor
) -> Grads:
    grad, source = at_least_float(grad), rows_of_runs(starts, offsets, grad.shape[0])
    return (grad.new_zeros(rows, *grad.shape[1:]).index_add(0, source, grad),)


_copy_runs = Kernel(
    "copy_runs(Tensor values, Tensor starts, Tensor offsets, SymInt total) -> Tensor",
    fake=lambda values, starts, offsets, total: values.new_empty(total, *values.shape[1:]),
    size=lambda values, starts, offsets, total: total * math.prod(values.shape[1:]),
    keep=lambda needs, out, values, starts, offsets, total: (values.shape[0], starts, offsets),
    backward=_copy_runs_backward,
)

_broadcast = Kernel(
    "segment_broadcast(Tensor values, Tensor offsets, SymInt total) -> Tensor",
    fake=lambda values, offsets, total: values.new_empty(total, *values.shape[1:]),
    size=lambda values, offsets, total: total * math.prod(values.shape[1:]),
    keep=lambda needs, out, values, offsets, total: (offsets,),
    backward=lambda needs, grad, offsets: (segment_sum(grad, offsets),),
)

_to_padded = Kernel(
    "to_padded(Tensor values, Tensor offsets, SymInt length, Scalar fill) -> Tensor",
    fake=lambda values, offsets, length, fill: values.new_empty(
        offsets.shape[0] - 1, length, *values.shape[1:]
    ),
    size=lambda values, offsets, length, fill: length,
    keep=lambda needs, out, values, offsets, length, fill: (offsets, values.shape[0]),
    backward=lambda needs, grad, *kept: (from_padded(grad, *kept),),
)

_from_padded = Kernel(
    "from_padded(Tensor padded, Tensor offsets, SymInt total) -> Tensor",
    fake=lambda padded, offsets, total: padded.new_empty(total, *padded.shape[2:]),
    size=lambda padded, offsets, total: total,
    keep=lambda needs, out, padded, offsets, total: (offsets, padded.shape[1]),
    backward=lambda needs, grad, *kept: (to_padded(grad, *kept),),
)
