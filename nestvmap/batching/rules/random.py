"""Ops that draw. Their rules run only under randomness="different", or when nothing is drawn."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap.batching.layout import batched
from nestvmap.batching.registry import Alias, Op, family


def dropout(op: Op) -> Op:
    """Rule for a dropout that treats each element on its own."""
    active = op is not torch.nn.functional.alpha_dropout

    def apply(input: Tensor, p: Any = 0.5, training: Any = active, **options: Any) -> Tensor:
        training = options.get("train", training)
        if not 0 <= p <= 1:
            raise ValueError("the probability is not between 0 and 1")
        if not training or p == 0:
            return input
        x = batched(input)
        return x.like(op(x.packed, float(p), True))

    return apply


family(
    dropout,
    "F.dropout torch.dropout F.alpha_dropout torch.alpha_dropout",
    alias=Alias.SELF,
    keeps_order=True,
)
