"""Sorts, selections and scans as torch's own op, on all the segments of one length at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nestvmap.kernels.on_torch.buckets import calls_pay, copy_rows, segments, select_rows
from nestvmap.kernels.reference import rows_at, rows_of_runs
from nestvmap.kernels.thresholds import CPU, note_calls

__all__ = [
    "segment_arg_scan",
    "segment_argsort",
    "segment_scan",
    "segment_select",
    "segment_topk",
]

Dense = Callable[[Tensor, int, int], Tensor]  # (values, dim, k) -> a result that keeps the dim


def by_length(
    dense: Dense,
    out: Tensor,
    kept: Tensor,
    values: Tensor,
    offsets: Tensor,
    k: Tensor | None = None,
    only: Tensor | None = None,
) -> Any:
    """Fill the segments of `out`, whose offsets are `kept`, from those of `values`.

    `k` has a number for each segment. `only` lists the segments to fill, if not all.
    """
    if not values.is_cpu:
        return NotImplemented
    if only is None and calls_pay(offsets, values.numel(), CPU.segment_elements):
        ks = [0] * (offsets.shape[0] - 1) if k is None else k.tolist()
        for target, part, key in zip(segments(out, kept), segments(values, offsets), ks):
            if part.shape[0]:
                target.copy_(dense(part, 0, key))
        return out
    lengths = offsets.diff()
    ids, base = lengths.nonzero()[:, 0] if only is None else only, values.shape[0] + 1
    kinds, order = (lengths if k is None else k * base + lengths)[ids].sort()
    kinds, counts = kinds.unique_consecutive(return_counts=True)
    note_calls(len(kinds))
    ids = ids[order]
    rows = _rows(offsets, ids)
    groups = select_rows(values, rows).split_with_sizes((kinds % base * counts).tolist())
    results = [
        dense(group.view(count, kind % base, *values.shape[1:]), 1, kind // base).flatten(0, 1)
        for group, kind, count in zip(groups, kinds.tolist(), counts.tolist())
    ]
    copy_rows(out, rows if kept is offsets else _rows(kept, ids), torch.cat(results))
    return out


def _rows(offsets: Tensor, ids: Tensor) -> Tensor:
    """The rows of these segments, one segment after another."""
    ends = torch.constant_pad_nd(offsets.diff()[ids].cumsum(0), (1, 0))
    return rows_of_runs(offsets[ids], ends, int(ends[-1]))


def sorter(descending: bool, stable: bool) -> Dense:
    return lambda x, dim, _: x.argsort(dim=dim, descending=descending, stable=stable)


def leader(largest: bool, in_order: bool) -> Dense:
    return lambda x, dim, k: x.topk(k, dim, largest, in_order).indices


def selector(op: str) -> Dense:
    if op == "kthvalue":
        return lambda x, dim, k: x.kthvalue(k, dim, True).indices
    return lambda x, dim, _: getattr(x, op)(dim, True).indices


def segment_argsort(values: Tensor, offsets: Tensor, descending: bool, stable: bool) -> Any:
    out = offsets.new_empty(values.shape)
    return by_length(sorter(descending, stable), out, offsets, values, offsets)


def segment_topk(values: Tensor, offsets: Tensor, kept: Tensor, total: int, *options: bool) -> Any:
    out = offsets.new_empty(total, *values.shape[1:])
    return by_length(leader(*options), out, kept, values, offsets, kept.diff())


def segment_select(values: Tensor, offsets: Tensor, op: str, k: Tensor | None) -> Any:
    kept = torch.arange(offsets.shape[0], device=offsets.device)
    out = offsets.new_zeros(offsets.shape[0] - 1, *values.shape[1:])
    return by_length(selector(op), out, kept, values, offsets, k)


def segment_scan(values: Tensor, offsets: Tensor, op: str) -> Any:
    dense = lambda x, dim, _: getattr(x, op)(dim).to(x.dtype)
    return by_length(dense, values.new_empty(values.shape), offsets, values, offsets)


def segment_arg_scan(values: Tensor, offsets: Tensor, largest: bool) -> Any:
    if not values.is_cpu:
        return NotImplemented
    op, index = torch.cummax if largest else torch.cummin, offsets.new_empty(values.shape)
    if calls_pay(offsets, values.numel(), CPU.segment_elements // 8):
        out = values.new_empty(values.shape)
        for part, *targets in zip(*(segments(x, offsets) for x in (values, out, index))):
            op(part, 0, out=targets)
        return out, index
    by_length(lambda x, dim, _: op(x, dim).indices, index, offsets, values, offsets)
    return values.gather(0, rows_at(index, offsets)), index
