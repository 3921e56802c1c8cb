"""What `nn.MultiheadAttention` and `nn.Transformer` need beyond the general rules."""

from __future__ import annotations

import inspect
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nestvmap.batching.registry import Op, decomposition, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.state import THREAD, current


def body_of(function: Any) -> Op:
    """One of torch's Python functions, without the check that hands the call to an override."""
    scope = {**function.__globals__, "has_torch_function": lambda tensors: False}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


decomposition("F.multi_head_attention_forward")(body_of(F.multi_head_attention_forward))


@rule("torch._nested_tensor_from_mask_left_aligned")
def may_drop_padding(t: Tensor, mask: Tensor) -> bool:
    """`nn.TransformerEncoder` asks this on the way to its fused path, which a batch never takes.

    That path gives zeros for padded tokens. Where the loop takes it, a hook that lasts for one call
    puts the same zeros into the last layer's result.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not nn.TransformerEncoder.forward.__code__:
        frame = frame.f_back
    if frame is None:
        raise Decline("the caller is not nn.TransformerEncoder")
    run, layers = current(), frame.f_locals["self"].layers
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (t, *layers[0].parameters()))
    if trains or frame.f_locals["mask"] is not None or torch.is_autocast_enabled():
        return False
    padding = ~mask & (mask[:, 1:] <= mask[:, :-1]).all()  # only if it all comes last

    def zero_padding(layer: nn.Module, args: Any, out: Tensor) -> Tensor:
        if THREAD.run is run or not run.alive:
            hook.remove()
        return out.masked_fill(padding.unsqueeze(-1), 0) if THREAD.run is run else out

    hook = layers[-1].register_forward_hook(zero_padding)
    return False
