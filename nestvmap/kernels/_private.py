"""The private torch names that only the kernels use."""

from __future__ import annotations

import importlib

import torch

any_autocast_enabled = torch._C._is_any_autocast_enabled
no_autocast = torch._C._DisableAutocast
unwrap_if_dead = torch._C._functorch.unwrap_if_dead
is_view = torch.Tensor._is_view
cpu_flash_attention = torch._scaled_dot_product_flash_attention_for_cpu
cpu_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
# dlsym on this library also searches the OpenMP runtime that it links.
extension_path: str = torch._C.__file__


def varlen_attention_backward() -> torch._ops.OpOverloadPacket:
    importlib.import_module("torch.nn.attention.varlen")  # defines the op
    return torch.ops.torch_attn._varlen_attn_backward
