"""`embedding_bag`: the bags of all examples are the bags of one call."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap.batching.layout import agree, batched, reorder, to_fixed, to_ragged
from nestvmap.batching.registry import rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, require_same
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap
from nestvmap.batching.toolkit.checks import require_nonempty
from nestvmap.batching.toolkit.dims import shape_of
from nestvmap.kernels.transfer import take


def _leading_as_rows(x: Tensor, rank: int) -> BatchedNested:
    """`x` with a row for each place of its first `rank` dims, in row-major order."""
    out = batched(x)
    for dim in range(rank):
        out = to_ragged(out, dim)
    return reorder(out, range(rank))


def _starts(ids: BatchedNested, offsets: Tensor, closed: bool) -> BatchedNested:
    """The first row of each bag, from each example's own offsets."""
    if offsets.ndim != 1 or offsets.dtype not in (torch.int32, torch.int64):
        raise Decline("the offsets are not a vector of integers")
    require_nonempty(shape_of(offsets))
    given, device = _leading_as_rows(offsets, 1), ids.device
    owners, first = given.grid.owners(device), given.grid.coordinate(0, device) == 0
    bounds = ids.grid.offsets(device)
    starts, ends = given.packed + take(bounds, owners), take(bounds, owners + 1)
    valid = torch.where(first, given.packed == 0, starts >= starts.roll(1)) & (starts <= ends)
    reason = "the offsets do not divide the input into bags"
    if closed:  # torch's kernels disagree about any ids after the last offset
        ids.run.decline_unless(valid & ((starts == ends) | ~first.roll(-1)), reason)
    else:
        ids.run.require_or_assert(valid, reason)
    out = given.like(starts.clamp(min=0).minimum(ends))
    return batched(out[:-1]) if closed else out


@rule("F.embedding_bag")
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    if max_norm is not None or scale_grad_by_freq or is_batched(padding_idx):
        raise Decline("an option depends on each example's own ids")
    if input.ndim != (2 if offsets is None else 1) or weight.ndim != 2:
        raise Decline("an operand has the wrong number of dims")
    ids, device = _leading_as_rows(input, input.ndim), input.device
    if offsets is None:
        require_nonempty(ids.dims[1:])
        bags, fixed = ids.dims[0], type(shape_of(input)[0]) is not Size
        starts = ids.grid.segments(1, device).offsets(device)[:-1]
    else:
        found = _leading_as_rows(_starts(ids, offsets, include_last_offset), 1)
        bags, fixed, starts = found.dims[0], type(shape_of(offsets)[0]) is not Size, found.packed
    shares = None
    if per_sample_weights is not None:
        for have, want in zip(shape_of(per_sample_weights), shape_of(input), strict=True):
            require_same(have, want)
        shares = agree(_leading_as_rows(per_sample_weights, input.ndim).packed, ids.grid)
    table, index = weight, ids.packed
    if is_batched(weight):
        if sparse:
            raise Decline("the gradient of a per-example table is sparse")
        table, index, padding_idx = _table_of_ids(ids, weight, padding_idx)
    packed = F.embedding_bag(
        index, table, starts.to(index.dtype), mode=mode, sparse=sparse,
        per_sample_weights=shares, padding_idx=padding_idx,
    )  # fmt: skip
    out = wrap(ids.run, packed, (bags, packed.shape[1]))
    agree(packed, out.grid)
    return to_fixed(out, [0] if fixed else [])


def _table_of_ids(
    ids: BatchedNested, weight: Tensor, padding_idx: Any
) -> tuple[Tensor, Tensor, Any]:
    """For per-example tables: one table with a row for each id, its index and its padding row."""
    table = _leading_as_rows(F.embedding(ids, weight, padding_idx), ids.ndim).packed
    index = torch.arange(ids.packed.shape[0], device=ids.device)
    if padding_idx is None:
        return table, index, None
    padding = batched(ids == padding_idx % shape_of(weight)[0]).packed
    return F.pad(table, (0, 0, 1, 0)), (index + 1).masked_fill(padding, 0), 0
