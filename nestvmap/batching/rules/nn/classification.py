"""Losses over class scores. The number of classes may be ragged too."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap.batching.layout import Frame, as_size, batched, to_fixed
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.registry import as_user_code, decomposition, rule
from nestvmap.batching.rules.nn.losses import apply_reduction, reduction_of
from nestvmap.batching.rules.reduce.reductions import sum_
from nestvmap.batching.rules.reduce.scans import log_softmax
from nestvmap.batching.rules.shape.views import movedim
from nestvmap.batching.signals import Decline, Rerun
from nestvmap.batching.size import Size
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested
from nestvmap.batching.toolkit.blocks import Blocks
from nestvmap.batching.toolkit.checks import (
    decline_below,
    require_nonempty,
    require_shape,
    require_shared,
)
from nestvmap.batching.toolkit.dims import ragged_dims_in, shape_of
from nestvmap.batching.toolkit.dtypes import accumulation_dtype
from nestvmap.batching.toolkit.per_example import is_large, separately


def _classes_last(input: Tensor, weight: Tensor | None) -> BatchedNested:
    x = batched(input)
    if not x.ndim or not x.dtype.is_floating_point:
        raise Decline("the scores are not floats with a class dim")
    x = movedim(x, 1, -1) if x.ndim > 2 else x
    if weight is not None:
        require_shape(weight, x.dims[-1:])
    return x


def _of_labels(
    scores: BatchedNested,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0.0,
) -> Tensor:
    """The loss for log-probabilities with the classes last, and an integer target."""
    require_shape(target, scores.dims[:-1])
    if target.dtype != torch.int64 and (target.dtype != torch.uint8 or scores.ndim > 2):
        raise Decline("the labels are not int64")
    if weight is not None and (weight.dtype != scores.dtype or weight.requires_grad):
        raise Decline("the weight has another dtype, or requires grad")
    last = scores.ndim - 1
    frame = Frame(scores.run, scores.dims[:-1], [a for a in scores.axes if a != last])
    labels = frame.fill(target).long()
    counted = labels != ignore_index
    if last in scores.axes or type(weight) is BatchedNested:
        losses, weights = _label_losses(scores, frame, labels, counted, weight)
    else:
        flat = scores.packed.flatten(0, -2), labels.flatten()
        losses = F.nll_loss(*flat, weight, ignore_index=ignore_index, reduction="none")
        losses = losses.view(labels.shape)
        weights = counted if weight is None else weight[labels.where(counted, 0)].where(counted, 0)

    def total(losses: Tensor, weights: Tensor) -> Tensor:
        if reduction != "mean":
            return apply_reduction(frame.wrap(losses), reduction)
        wide = accumulation_dtype(scores.dtype)
        above, below = (sum_(frame.wrap(t.to(wide))) for t in (losses, weights))
        return above.like((above.packed / below.packed).to(scores.dtype))

    out = total(losses, weights.detach())  # torch follows a weight's tangent only in the smoothing
    if not smoothing:
        return out
    uniform = frame.fill((scores if weight is None else scores * weight).mean(-1))
    return (1 - smoothing) * out - smoothing * total(uniform.where(counted, 0), weights)


def _label_losses(
    scores: BatchedNested, frame: Frame, labels: Tensor, counted: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each label's weighted loss and its weight, laid out in `frame`."""
    index = frame.wrap(labels.where(counted, 0)).unsqueeze(-1)
    read = lambda table: frame.fill(table.gather(-1, index).squeeze(-1))
    if weight is None:
        return -read(scores).where(counted, 0), counted
    weights = read(weight.expand_as(scores)).where(counted, 0)
    return -(read(scores) * weights.detach()).where(counted, 0), weights


@rule("F.nll_loss")
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    **flags: Any,
) -> Tensor:
    require_shared(ignore_index)
    scores = _classes_last(input, weight)
    return _of_labels(scores, target, weight, ignore_index, reduction_of(**flags))


@rule("F.cross_entropy")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    **flags: Any,
) -> Tensor:
    require_shared(ignore_index, label_smoothing)
    if not 0 <= label_smoothing <= 1:
        raise Decline("label_smoothing is outside [0, 1]")
    label_smoothing = float(label_smoothing)  # it may be a tensor
    x, reduction = _classes_last(input, weight), reduction_of(**flags)
    scores = log_softmax(x, -1)
    if not target.dtype.is_floating_point:
        return _of_labels(scores, target, weight, ignore_index, reduction, label_smoothing)
    require_shape(target, input.shape)
    decline_below(1, [x.dims[x.ndim - 1]], "there are no classes")
    if ignore_index >= 0:
        raise Decline("probabilities cannot be ignored")
    target = batched(target.movedim(1, -1) if x.ndim > 2 else target)
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / x.dims[-1]
    fit = scores * target if weight is None else scores * target * weight
    return apply_reduction(-fit.sum(-1), reduction)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = None,
    options: Any = None,
    **rest: Any,
) -> Tensor:
    if options is not None:
        # Not a Decline: under torch's own vmap the chunked op computes no gradients.
        current().abort(Rerun(LoopOnly.OPTION, "linear_cross_entropy in chunks"))
    if input.ndim not in (1, 2) or linear_weight.ndim != 2:
        raise Decline("the operands are not matrices")
    if ignore_index is not None and target.dtype.is_floating_point:
        raise Decline("probabilities cannot be ignored")
    if linear_bias is not None:
        require_shape(linear_bias, linear_weight.shape[:1])
    ignored = -100 if ignore_index is None else ignore_index
    scores = F.linear(input, linear_weight, linear_bias)
    return F.cross_entropy(scores, target, ignore_index=ignored, **rest)


if hasattr(F, "linear_cross_entropy"):
    decomposition("F.linear_cross_entropy")(linear_cross_entropy)


@decomposition("F.multi_margin_loss")
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    **flags: Any,
) -> Tensor:
    if p not in (1, 2) or input.ndim not in (1, 2) or target.dtype != torch.int64:
        raise Decline("the arguments are not supported")
    if weight is not None and (weight.dtype != input.dtype or weight.requires_grad):
        raise Decline("the weight has another dtype, or requires grad")
    _classes_last(input, weight)
    if input.ndim == 1:  # the result takes the target's shape
        if target.ndim:
            require_shape(target, (1,))
        input = input[None] if target.ndim else input
    require_shape(target, input.shape[:-1])
    label = target.unsqueeze(-1)
    gaps = margin - input.gather(-1, label) + input
    others = torch.arange(input.shape[-1], device=input.device) != label
    losses = (gaps.where(others & (gaps > 0), 0) ** p).mean(-1)
    return apply_reduction(
        losses if weight is None else losses * weight[target], reduction_of(**flags)
    )


@rule("F.multilabel_margin_loss")
def multilabel_margin_loss(input: Tensor, target: Tensor, **flags: Any) -> Tensor:
    dims, reduction = shape_of(input), reduction_of(**flags)
    if dims and is_large((*dims, dims[-1]), input.device, 4):
        call = lambda x, labels: F.multilabel_margin_loss(x, labels, reduction=reduction)
        ragged = ragged_dims_in(dims[:-1]) if reduction == "none" else []
        return separately(call, [input, target], ragged)
    return _by_pairs_of_classes(input, target, reduction)


@as_user_code
def _by_pairs_of_classes(input: Tensor, target: Tensor, reduction: str) -> Tensor:
    if input.ndim not in (1, 2) or target.dtype != torch.int64:
        raise Decline("the arguments are not supported")
    require_shape(target, input.shape)
    x, classes = _classes_last(input, None), input.shape[-1]
    require_nonempty([x.dims[x.ndim - 1]])
    invalid = batched((target < -1) | (target >= classes))
    x.run.require(~invalid.packed, "a label is out of range")
    listed = (target < 0).cumsum(-1) == 0  # the labels end at the first -1
    labels = target.where(listed, 0)
    others = torch.zeros_like(labels).scatter_add(-1, labels, listed.long()) == 0
    gaps = 1 - input.gather(-1, labels).unsqueeze(-1) + input.unsqueeze(-2)
    active = listed.unsqueeze(-1) & others.unsqueeze(-2) & (gaps > 0)
    return apply_reduction(gaps.where(active, 0).sum((-2, -1)) / classes, reduction)


def _lengths(given: Any, device: torch.device) -> BatchedNested:
    """Lengths given as a tensor or as a sequence of sizes, as a per-example vector."""
    if not isinstance(given, Tensor):
        sizes = map(as_size, given)
        given = torch.stack(
            [
                batched(n, device) if type(n) is Size else torch.full((), n, device=device)
                for n in sizes
            ]
        )
    if given.dtype.is_floating_point:
        raise Decline("the lengths are not integers")
    return to_fixed(batched(given.reshape(given.numel()).to(device, torch.int64)), [0])


@rule("F.ctc_loss")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Torch's op takes padded sequences with their lengths, so examples just join its batch."""
    require_shared(blank)
    x: Any = batched(log_probs if log_probs.ndim != 2 else log_probs.unsqueeze(1))
    x, labels = to_fixed(x, [1, 2]), batched(targets)
    steps, counts = (_lengths(n, x.device) for n in (input_lengths, target_lengths))
    if labels.ndim == 1 and x.dims[1] == 1:  # concatenated targets, which must all be used
        labels = batched(labels.unsqueeze(0))
        x.run.require(batched(counts == labels.dims[1]).packed, "the targets have another length")
    if x.ndim != 3 or labels.ndim != 2:
        raise Decline("the targets of several sequences are concatenated")
    labels = to_fixed(labels, [0])
    for tensor in (steps, counts, labels[:, :0].sum(1)):
        require_shape(tensor, x.dims[1:2])
    require_nonempty(x.dims[d] for d in range(3))
    fits = batched((steps <= x.dims[0]) & (counts <= labels.dims[1]))
    x.run.require(fits.packed, "a length is beyond its sequence")
    blocks = Blocks(x.run, [n for n in (x.dims[0], labels.dims[1]) if type(n) is Size])

    def call(scores: Tensor, *rest: Tensor) -> Tensor:
        labels, steps, counts = (t.flatten(0, 1) for t in rest)
        joined = scores.movedim(1, 0).flatten(1, 2)
        losses = F.ctc_loss(joined, labels, steps, counts, blank, "none", zero_infinity)
        return losses.view(scores.shape[0], scores.shape[2])

    losses: Tensor = blocks.cut(list(map(call, *map(blocks.stack, (x, labels, steps, counts)))), ())
    if reduction == "mean":
        return (losses / counts.clamp_min(1)).mean()
    return apply_reduction(losses.squeeze(0) if log_probs.ndim == 2 else losses, reduction)
