"""What `nn.MultiheadAttention` and `nn.Transformer` need beyond the general rules."""

from __future__ import annotations

import inspect
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nestvmap.batching.registry import Op, decomposition, rule
from nestvmap.batching.signals import Decline, Rerun
from nestvmap.batching.state import current


def body_of(function: Any) -> Op:
    """One of torch's Python functions, without the check that hands the call to an override."""
    scope = {**function.__globals__, "has_torch_function": lambda tensors: False}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


decomposition("F.multi_head_attention_forward")(body_of(F.multi_head_attention_forward))


@rule("torch._nested_tensor_from_mask_left_aligned")
def may_drop_padding(t: Tensor, mask: Tensor) -> bool:
    """`nn.TransformerEncoder` asks this on the way to its fused path, which a batch never takes.

    That path returns zeros for padded tokens, so where the loop takes it the results would differ.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not nn.TransformerEncoder.forward.__code__:
        frame = frame.f_back
    if frame is None:
        raise Decline("the caller is not nn.TransformerEncoder")
    encoder = frame.f_locals["self"]
    tensors = [t, *encoder.layers[0].parameters()]
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if not trains and frame.f_locals["mask"] is None and not torch.is_autocast_enabled():
        current().abort(
            Rerun(
                "nn.TransformerEncoder's fused path zeroes padded tokens (build it with "
                "enable_nested_tensor=False, or drop the padding)"
            )
        )
    return False
