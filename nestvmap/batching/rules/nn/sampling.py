"""`grid_sample` of images at ragged points or of ragged images, and the grids for it."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap.batching import autocast
from nestvmap.batching.layout import agree, as_size, batched, reorder, to_fixed, to_ragged
from nestvmap.batching.registry import decomposition, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import require_same
from nestvmap.batching.tensor import BatchedNested, wrap
from nestvmap.batching.toolkit.checks import require_nonempty
from nestvmap.batching.toolkit.dims import ragged_dims_in, shape_of
from nestvmap.batching.toolkit.per_example import separately
from nestvmap.batching.toolkit.windows import prefers_separate_calls, reserve_output
from nestvmap.kernels.reference import at_least_float
from nestvmap.kernels.transfer import take

PLACES = (0, 2, 3)  # of (N, C, H, W)


def _by_place(x: Tensor) -> BatchedNested:
    """(N, C, H, W) with a row of C numbers for each place."""
    out = to_fixed(batched(x), [1])
    for dim in PLACES:
        out = to_ragged(out, dim)
    return reorder(out, PLACES)


def _pixel(at: Tensor, size: Tensor, border: bool, corners: bool) -> Tensor:
    """Coordinates in [-1, 1] as pixels. The CPU kernel rounds its multiply-add once."""
    if corners:
        at = (at + 1) * ((size - 1) / 2)
    else:
        at = ((at + 1).to(torch.float64 if at.is_cpu else at.dtype) * (size / 2) - 0.5).to(at.dtype)
    return at.where(at > 0, 0).where(at < size - 1, size - 1) if border else at


def _has_clear_nearest(at: Tensor, size: Tensor) -> bool:
    """Whether the nearest pixels are the same however a kernel rounds its multiply-add."""
    plain = (at + 1) * (size / 2) - 0.5
    if at.dtype == torch.float32 and at.is_cpu:
        clear = plain.round() == _pixel(at, size, False, False).round()
    else:
        clear = (plain % 1 - 0.5).abs() > 2 * torch.finfo(at.dtype).eps * size
    return bool(clear.all())


@rule("F.grid_sample")
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: Any = None,
) -> Tensor:
    dims, wanted = shape_of(input), shape_of(grid)
    if not ragged_dims_in((*dims, *wanted)):
        raise Decline("torch's own rule makes this one call")
    if input.ndim != 4 or grid.ndim != 4 or input.dtype != grid.dtype:
        raise Decline("the operands are not an image and a grid of one dtype")
    require_same(dims[0], wanted[0])
    require_same(wanted[3], 2)
    require_nonempty(dims[2:])
    shape = (*dims[:2], *wanted[1:3])
    reserve_output(shape, input)
    call = lambda x, at: F.grid_sample(x, at, mode, padding_mode, align_corners)
    if prefers_separate_calls(input, shape[2:], 16) or prefers_separate_calls(input, dims[2:], 1):
        return separately(call, [input, grid], ragged_dims_in(shape))
    if mode not in ("bilinear", "nearest") or padding_mode not in ("zeros", "border"):
        raise Decline("bicubic sampling and reflection are not batched")
    if mode == "nearest" and input.dtype.itemsize < 4:
        raise Decline("torch's kernels round half-precision coordinates in different ways")
    if not input.dtype.is_floating_point:
        raise Decline("the input is not floating-point")

    image, points, device = _by_place(input), _by_place(grid.permute(0, 3, 1, 2)), input.device
    eager = not image.run.traced
    if eager and device.type == "cpu":  # where the gradients differ between torch's kernels
        image.run.decline_unless(points.packed.isfinite(), "a coordinate is not finite")
    owners = points.grid.owners(device).unsqueeze(1)
    sizes = torch.cat([take(image.dims[d].partition.on(device), owners) for d in (3, 2)], 1)
    at = at_least_float(agree(points.packed, points.grid))
    rounds = mode == "nearest" and not align_corners and eager
    if rounds and not _has_clear_nearest(at.detach(), sizes.to(at.dtype)):
        return separately(call, [input, grid], ragged_dims_in(shape))
    at = _pixel(at, sizes.to(at.dtype), padding_mode == "border", bool(align_corners))
    if mode == "nearest" or at.is_cuda:  # there a point that is not finite lies outside
        at = at.where(at.isfinite(), -2)
    # The neighbours of each point: (points, 1 or 4, x and y).
    steps = torch.arange(4, device=device)
    steps = torch.stack([steps % 2, steps // 2], 1)
    if mode == "nearest":
        at, steps = at.round(), steps[:1]
    low, share = at.detach().floor().unsqueeze(1), (at - at.detach().floor()).unsqueeze(1)
    taps = low.clamp(-2, 2**31).long() + steps
    across, down = torch.where(steps == 1, share, 1 - share).unbind(2)
    inside = ((taps >= 0) & (taps < sizes.unsqueeze(1))).all(2)
    item = points.grid.coordinate(0, device).unsqueeze(1)
    rows = image.grid.locate(owners, [item, taps[..., 1], taps[..., 0]])
    values = F.pad(at_least_float(image.packed), (0, 0, 1, 0))[(rows + 1).where(inside, 0)]
    packed = (values * (across * down).unsqueeze(2)).sum(1).to(input.dtype)
    out = wrap(image.run, packed, (points.dims[0], packed.shape[1], *points.dims[2:]), PLACES)
    return to_fixed(out, [d for d in reversed(PLACES) if d not in ragged_dims_in(shape)])


@decomposition("F.affine_grid")
def affine_grid(theta: Tensor, size: Any, align_corners: Any = None) -> Tensor:
    count, channels, *places = map(as_size, size)
    rank = len(places)
    if rank not in (2, 3) or not theta.dtype.is_floating_point:
        raise Decline("the size is not an image's or a volume's, or theta is not floating-point")
    for have, want in zip(shape_of(theta), (count, rank, rank + 1), strict=True):
        require_same(have, want)
    require_nonempty([count, channels, *places])
    lines = []
    for n in places:
        line = torch.linspace(-1, 1, n, dtype=theta.dtype, device=theta.device)
        lines.append(line * (n > 1) if align_corners else line * (n - 1) / n)
    at = torch.meshgrid(*lines, indexing="ij")
    points = torch.stack([*reversed(at), torch.ones_like(at[0])], -1)
    return torch.einsum("...k,nok->n...o", points, theta)


for _table in autocast.TABLES.values():  # autocast acts on a product inside torch's op
    _table[F.affine_grid] = autocast.Cast.IRREGULAR
