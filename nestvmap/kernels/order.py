"""Sorting and selection along the rows of `values (T, *F)`. Results are positions in a segment.

NaN is the largest value. Where torch promises no order among equal values, the CPU back ends make
the choice of torch's own op on that segment, and the others take them in order of position.
"""

from __future__ import annotations

from torch import Tensor

from nestvmap.kernels.kernel import Kernel


def segment_argsort(values: Tensor, offsets: Tensor, descending: bool, stable: bool) -> Tensor:
    """(T, *F) -> (T, *F)."""
    return _argsort(values.detach(), offsets, descending, stable)


def segment_topk(
    values: Tensor, offsets: Tensor, kept: Tensor, total: int, largest: bool, in_order: bool
) -> Tensor:
    """(T, *F) -> (total, *F). `kept` is the result's offsets, so it gives each segment's k."""
    return _topk(values.detach(), offsets, kept, total, largest, in_order)


def segment_select(values: Tensor, offsets: Tensor, op: str, k: Tensor | None = None) -> Tensor:
    """(T, *F) -> (B, *F), for "median", "nanmedian", "mode", or "kthvalue" with `k (B,)`.

    An empty segment gives 0.
    """
    return _select(values.detach(), offsets, op, k)


_argsort = Kernel(
    "segment_argsort(Tensor values, Tensor offsets, bool descending, bool stable) -> Tensor",
    fake=lambda values, offsets, *options: offsets.new_empty(values.shape),
)

_topk = Kernel(
    "segment_topk(Tensor values, Tensor offsets, Tensor kept, SymInt total, bool largest,"
    " bool in_order) -> Tensor",
    fake=lambda values, offsets, kept, total, *_: offsets.new_empty(total, *values.shape[1:]),
    size=lambda values, offsets, kept, total, *_: total,
)

_select = Kernel(
    "segment_select(Tensor values, Tensor offsets, str op, Tensor? k) -> Tensor",
    fake=lambda values, offsets, *_: offsets.new_empty(offsets.shape[0] - 1, *values.shape[1:]),
)
