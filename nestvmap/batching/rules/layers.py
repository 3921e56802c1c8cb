"""Layers with parameters."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap.batching.layout import to_fixed
from nestvmap.batching.registry import rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.tensor import BatchedNested, is_batched, wrap


@rule("F.linear")
def linear(input: Any, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_batched(weight) or is_batched(bias) or not input.ndim or weight.ndim != 2:
        out = torch.matmul(input, weight.t())
        return out if bias is None else out + bias
    x = to_fixed(input, [input.ndim - 1])
    return x.like(F.linear(x.packed, weight, bias))


@rule("F.embedding")
def embedding(
    input: BatchedNested,
    weight: Tensor,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if is_batched(weight) or max_norm is not None or scale_grad_by_freq:
        raise Decline("the table differs between examples")
    out = F.embedding(input.packed, weight, padding_idx, sparse=sparse)
    return wrap(input.run, out, (*input.dims, weight.shape[1]), input.axes)


@rule("F.layer_norm")
def layer_norm(
    input: BatchedNested,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    first = input.ndim - len(normalized_shape)
    if first < 0 or any(map(is_batched, (weight, bias, eps, *normalized_shape))):
        raise Decline("the parameters differ between examples")
    x = to_fixed(input, range(first, input.ndim))
    return x.like(F.layer_norm(x.packed, normalized_shape, weight, bias, eps))
