"""Losses that compare element with element, or embedding with embedding."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap.batching.layout import Frame, batched
from nestvmap.batching.registry import Op, decomposition, family, rule
from nestvmap.batching.rules.reduce.norms import clamp_min_unseen
from nestvmap.batching.rules.reduce.reductions import mean, sum_
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import same
from nestvmap.batching.toolkit.checks import require_shape, require_shared


def reduction_of(reduction: str = "mean", size_average: Any = None, reduce: Any = None) -> str:
    """The reduction that is meant, given torch's two deprecated flags."""
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def apply_reduction(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("none", "mean", "sum"):
        raise Decline("the reduction is unknown")
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def pointwise_loss(op: Op) -> Op:
    """Rule for a loss that is a pointwise op followed by a reduction."""
    name, parameters = op.__name__, list(inspect.signature(op).parameters)
    compared = parameters[: parameters.index("target") + 1]
    binary = name.startswith("binary")

    def apply(*args: Any, **options: Any) -> Tensor:
        options.update(zip(parameters, args))
        flags = {
            key: options.pop(key)
            for key in ("reduction", "size_average", "reduce")
            if key in options
        }
        how = reduction_of(**flags)
        tensors = [options.pop(key) for key in compared]
        weights = {
            key: w for key in ("weight", "pos_weight") if (w := options.pop(key, None)) is not None
        }
        require_shared(*options.values())
        everything, first = [*tensors, *weights.values()], tensors[0]
        if any(not t.ndim for t in everything) and len({t.dtype for t in everything}) > 1:
            raise Decline("a scalar has another dtype")
        if binary:
            require_shape(tensors[1], first.shape)
        elif weights:
            require_shape(weights["weight"], first.shape)
        elif name == "margin_ranking_loss" and len({t.ndim for t in tensors}) > 1:
            raise Decline("the ranks differ")
        frame = Frame.of(tensors)
        if name == "soft_margin_loss":
            require_shape(first, frame.dims)
        options |= {key: frame.fill(w) for key, w in weights.items()}
        losses = frame.wrap(op(*map(frame.fill, tensors), **options, reduction="none"))
        if name == "kl_div" and flags.get("reduction") == "batchmean":
            total = apply_reduction(losses, "sum" if how == "batchmean" else how)
            return total / first.shape[0] if first.ndim else total
        if how == "mean" and weights and name in ("mse_loss", "l1_loss"):
            return sum_(losses) / weights["weight"].sum()
        return mean(losses) if how == "mean" else apply_reduction(losses, how)

    return apply


family(
    pointwise_loss,
    """
    F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.kl_div F.poisson_nll_loss
    F.binary_cross_entropy F.binary_cross_entropy_with_logits F.soft_margin_loss
    F.hinge_embedding_loss F.margin_ranking_loss
    """,
)


def _variance_like(input: Tensor, var: Any) -> Tensor:
    """`var` checked and aligned with `input`, by torch's rule, which compares only the sizes."""
    if isinstance(var, float):
        var = var * torch.ones_like(input)
    each = batched(var < 0)
    each.run.require(~each.packed, "a variance is negative")
    if var.ndim == input.ndim - 1:
        require_shape(var, input.shape[:-1])
        return var.unsqueeze(-1)
    ones = [d for d, n in enumerate(var.shape) if same(n, 1) and not same(input.shape[d], 1)]
    require_shape(var, [1 if [d] == ones else n for d, n in enumerate(input.shape)])
    return var


@decomposition("F.gaussian_nll_loss")
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    var = _variance_like(input, var)
    if not var.dtype.is_floating_point:
        raise Decline("the variance is not a float")
    var = clamp_min_unseen(var, eps)
    losses = (var.log() + (input - target).square() / var) / 2
    return apply_reduction(losses + math.log(2 * math.pi) / 2 if full else losses, reduction)


@decomposition("F.multilabel_soft_margin_loss")
def multilabel_soft_margin_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, **flags: Any
) -> Tensor:
    fit = target * F.logsigmoid(input) + (1 - target) * F.logsigmoid(-input)
    fit = fit if weight is None else fit * weight
    return apply_reduction(-fit.sum(input.ndim - 1) / input.shape[-1], reduction_of(**flags))


@decomposition("F.cosine_embedding_loss")
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, **flags: Any
) -> Tensor:
    if target.ndim > 1 or not input1.ndim == input2.ndim == target.ndim + 1:
        raise Decline("the ranks do not fit")
    a, b = (x.square().sum(-1) + 1e-12 for x in (input1, input2))
    cosine = (input1 * input2).sum(-1) / (a * b).sqrt()
    apart = (cosine - margin).clamp_min(0).where(target == -1, 0)
    return apply_reduction((1 - cosine).where(target == 1, apart), reduction_of(**flags))


@decomposition("F.triplet_margin_with_distance_loss")
def triplet_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Any = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    require_shared(margin)
    if margin <= 0 or not anchor.ndim == positive.ndim == negative.ndim:
        raise Decline("the margin is not positive, or the ranks differ")
    distance = distance_function or torch.pairwise_distance
    near, far = distance(anchor, positive), distance(anchor, negative)
    if swap:
        far = torch.minimum(far, distance(positive, negative))
    return apply_reduction((margin + near - far).clamp_min(0), reduction)


@rule("F.triplet_margin_loss")
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    **flags: Any,
) -> Tensor:
    return triplet_loss(
        anchor,
        positive,
        negative,
        distance_function=lambda a, b: torch.pairwise_distance(a, b, p, eps),
        margin=margin,
        swap=swap,
        reduction=reduction_of(**flags),
    )
