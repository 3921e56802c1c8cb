"""Torchvision's ops for object detection. Its `batched_nms` is Python around `nms`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.layout import batched, to_fixed
from nestvmap.batching.registry import Op, foreign
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import same
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap
from nestvmap.batching.toolkit.dims import ragged_dims_in, shape_of
from nestvmap.batching.toolkit.per_example import is_large, separately
from nestvmap.batching.toolkit.windows import reserve_output
from nestvmap.kernels.thresholds import thresholds_for

ROUNDS, ROUNDS_PER_WAIT = 32, 4


def nms(op: Op) -> Op:
    """A call for each example. One call would compare boxes across them, in quadratic time.

    On a device every call waits, so there many small examples are done together.
    """

    def apply(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
        if current().traced:
            raise Decline("a graph cannot make a call for each example")
        if _suits_one_matrix(dets, scores, iou_threshold):
            kept = _suppress(batched(dets).detach(), batched(scores).detach(), iou_threshold)
            if kept is not None:
                return kept
        return separately(op, (dets, scores, iou_threshold), [0])

    return apply


def _suits_one_matrix(dets: Tensor, scores: Tensor, threshold: Any) -> bool:
    if dets.is_cpu or dets.device != scores.device or (dets.ndim, scores.ndim) != (2, 1):
        return False
    n, corners = shape_of(dets)
    return (
        current().count >= thresholds_for(dets.device).few_calls
        and type(threshold) is float
        and threshold >= 0
        and dets.dtype == scores.dtype
        and dets.dtype in (torch.float32, torch.float64)
        and same(corners, 4)
        and same(n, shape_of(scores)[0])
        and not is_large((n, n), dets.device)
    )


def _suppress(dets: Any, scores: Any, threshold: float) -> Tensor | None:
    """A box stays if no better box that stays overlaps it. Repeat that until nothing changes.

    Gives up if that takes long, or if the op's own rounding could decide an overlap.
    """
    order = scores.argsort(dim=0, descending=True, stable=True)
    low, high = dets[order].split(2, 1)
    sides = (high[:, None].minimum(high) - low[:, None].maximum(low)).clamp(min=0)
    area, shared = (high - low).prod(1), sides.prod(2)
    overlap = shared / (area[:, None] + area - shared)
    close = (overlap.packed - threshold).abs() < 1e-5 * threshold
    if close.any() | ~area.packed.isfinite().all():
        return None
    beats = (overlap > threshold).triu(1)
    stays = ~beats.any(0)
    for _ in range(ROUNDS // ROUNDS_PER_WAIT):
        for _ in range(ROUNDS_PER_WAIT):
            before, stays = stays, ~(beats & stays[:, None]).any(0)
        if before.packed.equal(stays.packed):
            return order[stays]
    return None


def roi_align(op: Op) -> Op:
    """The boxes of all examples are those of one call, unless the images differ in size."""

    def apply(input: Tensor, rois: Tensor, *options: Any, **named: Any) -> Tensor:
        if named:
            raise Decline("an option is given by name")
        if input.ndim != 4 or rois.ndim != 2 or any(map(is_batched, options[1:3])):
            raise Decline("the operands are not images and boxes, or the output size varies")
        run, dims = current(), (shape_of(rois)[0], shape_of(input)[1], *options[1:3])
        reserve_output(dims, input)
        own = type(input) is BatchedNested
        # A box names its image by a float, which must be able to count all images.
        exact = rois.dtype in (torch.float32, torch.float64) and not _torch.any_autocast()
        if any(map(is_batched, options)) or (own and (batched(input).axes or not exact)):
            if run.traced:
                raise Decline("a graph cannot make a call for each example")
            return separately(op, (input, rois, *options), ragged_dims_in(dims))
        boxes = to_fixed(batched(rois), [1])
        rows = boxes.packed.flatten(0, -2)
        if own:
            count, image = shape_of(input)[0], boxes.packed[..., 0].detach().trunc()
            run.require((image >= 0) & (image < count), "a box names an image that is not there")
            owners = boxes.grid.owners(boxes.device)
            image = image + count * (owners if boxes.axes else owners[:, None])
            rows = torch.cat([image.flatten()[:, None], rows[:, 1:]], 1)
            input = batched(input).packed.flatten(0, 1)
        out = op(input, rows, *options)
        return wrap(run, out.unflatten(0, boxes.packed.shape[:-1]), dims)

    return apply


foreign(nms, "torchvision.nms")
foreign(roi_align, "torchvision.roi_align")
