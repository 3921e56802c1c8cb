"""Asking whether a derivative may be taken, and hiding a value from one."""

from __future__ import annotations

import torch
from torch import Tensor

from nestvmap._compat import _torch


def without_gradient(x: Tensor) -> Tensor:
    """The same values, hidden from reverse mode. Unlike `detach`, it keeps a tangent."""
    with torch.no_grad():
        return x.clone() if _torch.forward_mode_active() else x.detach()


def may_be_differentiated(x: Tensor) -> bool:
    """Whether a derivative may be taken. `requires_grad` shows no tangent and no outer level."""
    return x.requires_grad or _torch.forward_mode_active() or _torch.functorch_active()
