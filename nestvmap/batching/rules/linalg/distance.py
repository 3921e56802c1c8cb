"""Distances between all pairs of rows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from nestvmap import kernels
from nestvmap.batching.grid import grid_of
from nestvmap.batching.layout import reorder, to_fixed
from nestvmap.batching.registry import rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap
from nestvmap.batching.toolkit.checks import with_matching_dim
from nestvmap.batching.toolkit.dims import any_ragged, ragged_dims_in, shape_of
from nestvmap.batching.toolkit.gradients import may_be_differentiated
from nestvmap.batching.toolkit.per_example import is_large, separately
from nestvmap.batching.toolkit.stacks import Stack
from nestvmap.kernels.backend import is_compiled
from nestvmap.kernels.pair import pair_minkowski
from nestvmap.kernels.segment import copy_runs
from nestvmap.kernels.thresholds import thresholds_for

AUTOMATIC = "use_mm_for_euclid_dist_if_necessary"
BY_PRODUCT = "use_mm_for_euclid_dist"
EXACT = "donot_use_mm_for_euclid_dist"
FEW_ROWS = 25  # up to here torch subtracts, which unlike a matrix product is exact near zero
WIDE = 64
_PDIST_COST = (1 / 32, 8)  # of a pair, in gathered numbers: with a fast kernel, and without


@rule("torch.cdist", keeps_order=True)
def cdist(x1: Any, x2: Any, p: float = 2.0, compute_mode: str = AUTOMATIC) -> Tensor:
    if is_batched(p) or p < 0 or compute_mode not in (AUTOMATIC, BY_PRODUCT, EXACT):
        raise Decline("p or the compute mode is invalid")
    if x1.dtype != x2.dtype or x1.dtype not in (torch.float32, torch.float64):
        raise Decline("the operands are not both float32 or both float64")
    x2 = with_matching_dim(x1, -1, x2, -1)
    (n, width), (m, other_width) = shape_of(x1)[-2:], shape_of(x2)[-2:]
    ragged_width = type(width) is type(other_width) is Size
    if x1.ndim == x2.ndim == 2 and _calls_pay(x1, n, m, width, p == 2 and compute_mode != EXACT):
        Stack([(n, m)], x1.device).reserve((n, m), x1.dtype)
        op = lambda a, b: torch.cdist(a, b, p, compute_mode)
        return separately(op, [x1, x2], ragged_dims_in((n, m)))
    if ragged_width:
        if p == math.inf and (may_be_differentiated(x1) or may_be_differentiated(x2)):
            raise Decline("the gradient of a tie depends on the op")
        return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    x1, x2 = (to_fixed(x, [x.ndim - 1]) if is_batched(x) else x for x in (x1, x2))
    if type(x2) is not BatchedNested and x2.ndim == 2:
        return _to_shared(x1, x2, p, compute_mode)
    if type(x1) is not BatchedNested and x1.ndim == 2:
        return _to_shared(x2, x1, p, compute_mode).mT

    stack, width = Stack([shape_of(x1), shape_of(x2)], x1.device), shape_of(x1)[-1]
    if type(n) is not Size and type(m) is not Size:
        heads = math.prod(d for d in stack.dims if type(d) is not Size)
        grid_of(stack.run, stack.sizes).reserve(heads * n * m * x1.dtype.itemsize)
        out = torch.cdist(stack.fold(x1, n, width), stack.fold(x2, m, width), p, compute_mode)
        return stack.unfold(out, (n, m), (n, m))
    rows, columns = stack.ragged(n), stack.ragged(m)
    grid = grid_of(stack.run, [*stack.sizes, rows, columns])
    grid.reserve(math.prod(d for d in stack.dims if type(d) is not Size) * x1.dtype.itemsize)
    x, y = stack.fold(x1, rows, width), stack.fold(x2, columns, width)
    args = x, y, stack.offsets(rows), stack.offsets(columns), stack.offsets(rows, columns)
    out = (
        kernels.pair_distance(*args, grid.total) if p == 2 else pair_minkowski(*args, grid.total, p)
    )
    return stack.unfold(out, (rows, columns), (n, m))


def _calls_pay(x: Tensor, n: Any, m: Any, width: Any, by_product: bool) -> bool:
    """Whether to call torch's op for each example.

    No kernel takes a ragged width, and on wide rows a matrix product beats their differences.
    """
    run = current()
    if run.traced or not any_ragged((n, m, width)):
        return False
    if type(width) is not Size and not (by_product and width >= WIDE):
        return False
    sizes = [d for d in (n, m, width) if type(d) is Size]
    work = grid_of(run, sizes).total * math.prod(d for d in (n, m, width) if type(d) is not Size)
    call = thresholds_for(x.device).call_cost
    return work > run.count * (call // 16 if type(width) is Size else call * 16)


def _to_shared(x: BatchedNested, points: Tensor, p: float, mode: str) -> BatchedNested:
    """Distances to shared points in one call, by torch's method for the smallest example."""
    n = x.dims[-2]
    many = n.at_least(FEW_ROWS + 1) if type(n) is Size else n > FEW_ROWS
    if mode == AUTOMATIC and not many and points.shape[0] <= FEW_ROWS:
        mode = EXACT
    row = math.prod(x.packed.shape[1:-1]) * points.shape[0]
    x.grid.reserve(row * x.dtype.itemsize, points.numel() * x.dtype.itemsize)
    out = torch.cdist(x.packed.flatten(0, -2), points, p, mode)
    return x.like(out.view(*x.packed.shape[:-1], points.shape[0]))


def _may_give_nan(x: BatchedNested) -> bool:
    """On the CPU, the largest difference is NaN in `pdist`, where `cdist` passes over a NaN."""
    return x.run.can_read(x.packed) and not bool(x.packed.isfinite().all())


@rule("torch.pdist")
def pdist(input: Any, p: float = 2) -> Tensor:
    if input.ndim != 2 or is_batched(p):
        raise Decline("the input is not a matrix, or p differs between examples")
    n, device = input.dims[0], input.device
    Stack([(n, n)], device).reserve((n, n), input.dtype)
    ragged = type(n) is Size
    singly = not ragged or not (p == 2 and is_compiled("pair_distance", input.packed))
    if is_large((n, n), device, _PDIST_COST[singly]) or (p == math.inf and _may_give_nan(input)):
        return separately(lambda x: torch.pdist(x, p), [input], ragged_dims_in([n]))
    square: Any = cdist(input, input, p, EXACT)
    if not ragged:
        i, j = torch.triu_indices(n, n, 1, device=device)
        return square[i, j]
    # Each row of the square ends in a run of the result.
    square, size = reorder(square, (0, 1)), n * (n - 1) // 2
    owner, row = n.partition.owners(device), n.partition.positions(device)
    width = n.partition.on(device).index_select(0, owner)
    starts = square.grid.offsets(device).index_select(0, owner) + row * (width + 1) + 1
    offsets = torch.constant_pad_nd((width - row - 1).cumsum(0), (1, 0))
    return wrap(input.run, copy_runs(square.packed, starts, offsets, size.partition.total), (size,))
