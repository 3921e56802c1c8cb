"""From a buffer and its row boundaries to a batch that is a view of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.errors import RaggedShapeError
from nestvmap.kernels.transfer import upload
from nestvmap.nested import checks, layout
from nestvmap.nested.layout import Parts
from nestvmap.nested.partition import Partition, as_count, to_host


def from_offsets(values: Any, offsets: Any, low: int | None, high: int | None) -> Parts:
    values = _values(values)
    with _torch.lasting():
        offsets = checks.integers(offsets, "offsets")
        if not offsets.shape[0]:
            raise RaggedShapeError("`offsets` is empty, but needs one entry more than the batch.")
        host = checks.offsets(to_host(offsets), values.shape[0])
        first, total = as_count(host[0]), as_count(host[-1] - host[0])
        rows = partition(host[1:] - host[:-1], offsets.device, total, low, high)
    return layout.assemble(layout.take_rows(values, first, total), [rows], (0,))


def from_lengths(values: Any, lengths: Any, low: int | None, high: int | None) -> Parts:
    values = _values(values)
    with _torch.lasting():
        lengths = checks.integers(lengths, "lengths")
        host = checks.lengths(to_host(lengths), values.shape[0])
        rows = partition(host, lengths.device, values.shape[0], low, high)
    return layout.assemble(values[:], [rows], (0,))  # a new object, for Jagged to mark as dynamic


def partition(
    host: Tensor,
    device: torch.device,
    total: int | None = None,
    low: int | None = None,
    high: int | None = None,
) -> Partition:
    """A partition on `device` of lengths that were checked on the host."""
    if low is not None or high is not None:
        host = checks.extremes(host, low, high)
    if host.device == device:
        return Partition(host, total, min_length=low, max_length=high)
    return Partition(upload(host, device), total, min_length=low, max_length=high, host=host)


def _values(values: Any) -> Tensor:
    values = checks.as_tensor(values)
    checks.rank_at_least(values, 1, "values", "(rows, ...)")
    return values
