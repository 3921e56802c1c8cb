"""The autograd context that a pass expects. A change means that the function opened its own."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from nestvmap._compat import _torch


class Context(NamedTuple):
    level: int | None  # of torch.func, at which the function's ops run
    first_level: int | None  # the same at the start
    grad_mode: bool
    may_record: bool  # whether autograd may record the function's ops
    hook: Any  # on saved tensors
    dispatch_modes: int
    watches_functions: bool  # whether the forward of an `autograd.Function` can be noticed

    @staticmethod
    def now() -> Context:
        level, grad_mode = _torch.functorch_level(), torch.is_grad_enabled()
        hook, modes = _torch.saved_tensor_hook(), _torch.dispatch_modes()
        watches = _torch.forward_grad_enabled() or grad_mode
        return Context(level, level, grad_mode, grad_mode, hook, modes, watches)

    @property
    def outermost(self) -> bool:
        """Whether no torch.func transform of the function's is open."""
        return self.level == self.first_level
