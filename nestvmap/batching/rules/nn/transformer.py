"""What `nn.MultiheadAttention` and `nn.Transformer` need beyond the general rules."""

from __future__ import annotations

import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap.batching.layout import batched
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.registry import Op, decomposition, rule
from nestvmap.batching.signals import Rerun
from nestvmap.batching.state import current


def body_of(function: Any) -> Op:
    """One of torch's Python functions, without the check that hands the call to an override."""
    scope = {**function.__globals__, "has_torch_function": lambda tensors: False}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


decomposition("F.multi_head_attention_forward")(body_of(F.multi_head_attention_forward))


@rule("torch._nested_tensor_from_mask_left_aligned")
def may_drop_padding(t: Tensor, mask: Tensor) -> bool:
    """`nn.TransformerEncoder` asks this on the way to its fused path, which a batch never takes.

    That path gives zeros for padded tokens, if they all come last and nothing is being trained.
    """
    trains = torch.is_grad_enabled() and t.requires_grad
    if not (trains or torch.is_autocast_enabled()):
        dropped = batched(~mask.all() & (mask[:, 1:] <= mask[:, :-1]).all())
        if dropped.packed.any():
            current().abort(Rerun(LoopOnly.FUSED_PADDING, spoils=True))
    return False
