"""The private names that tell whether anything else uses a tensor's memory."""

from __future__ import annotations

import torch
from torch import Tensor

from nestvmap._compat._registry import Feature, private

_use_count = private("torch._C._storage_Use_Count", Feature.NONE, lambda address: None)


def _users(tensor: Tensor) -> int | None:
    storage = tensor.untyped_storage()
    address = getattr(storage, "_cdata", None)
    return _use_count(address) if address and storage.resizable() else None


_ALONE = _users(torch.empty(1, device="cpu"))


def is_only_user(tensor: Tensor) -> bool:
    """Whether torch allocated this memory and no other tensor is over it. If unsure, False."""
    return _ALONE is not None and _users(tensor) == _ALONE
