"""What `nn.MultiheadAttention` and `nn.Transformer` need beyond the general rules."""

from __future__ import annotations

import inspect
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nestvmap._compat import _torch
from nestvmap.batching.registry import Op, decomposition, rule
from nestvmap.batching.signals import Decline
from nestvmap.batching.state import current
from nestvmap.batching.tensor import BatchedNested


def body_of(function: Any) -> Op:
    """One of torch's Python functions, without the check that hands the call to an override."""
    scope = {**function.__globals__, "has_torch_function": lambda tensors: False}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


decomposition("F.multi_head_attention_forward")(body_of(F.multi_head_attention_forward))


_PADDING = "encoder padding"  # the key in `run.notes` for what `zero_padded_tokens` has left to do


@rule("torch._nested_tensor_from_mask_left_aligned")
def may_drop_padding(t: Tensor, mask: Tensor) -> bool:
    """`nn.TransformerEncoder` asks this on the way to its fused path, which a batch never takes.

    That path gives zeros for padded tokens. Where the loop takes it, this notes the padding for
    `zero_padded_tokens`. No later op tells where the encoder ends, so it reads the caller's layers.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not nn.TransformerEncoder.forward.__code__:
        frame = frame.f_back
    if frame is None:
        raise Decline("the caller is not nn.TransformerEncoder")
    run, layers = current(), frame.f_locals["self"].layers
    run.notes.pop(_PADDING, None)
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (t, *layers[0].parameters()))
    if trains or frame.f_locals["mask"] is not None or torch.is_autocast_enabled():
        return False
    if _torch.function_modes():  # any mode turns the fused path off, a default device included
        return False
    padding = ~mask & (mask[:, 1:] <= mask[:, :-1]).all()  # only if it all comes last
    weight = layers[-1].norm2.weight  # the fused path needs layers that end with this norm
    run.notes[_PADDING] = padding, weight, sum(layer.norm2.weight is weight for layer in layers)
    return False


def zero_padded_tokens(out: BatchedNested, weight: Tensor | None) -> Tensor:
    """The result of a layer norm, with zeros for padded tokens if it ends an encoder's layers."""
    notes = out.run.notes
    if _PADDING not in notes or notes[_PADDING][1] is not weight:
        return out
    padding, _, uses = notes.pop(_PADDING)
    if uses > 1:  # the encoder repeats one layer
        notes[_PADDING] = padding, weight, uses - 1
        return out
    return out.masked_fill(padding.unsqueeze(-1), 0)
