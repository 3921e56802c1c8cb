"""The modes that torch keeps for each thread. Ctrl-C may land in any `__exit__` that ends one."""

from __future__ import annotations

import traceback
from collections.abc import Callable

import torch

from nestvmap._compat import _torch
from nestvmap._compat._registry import Feature, private

_modes = private("torch._C._len_torch_function_stack", Feature.NONE, int)
_pop_level = private("torch._C._functorch.pop_dynamic_layer_stack", Feature.NONE)
_pop_hooks = private("torch._C._autograd._pop_saved_tensors_default_hooks", Feature.NONE)


def settings() -> Callable[[BaseException], None]:
    """What puts the modes back as they are now, after an interrupt."""
    grad_mode, modes = torch.is_grad_enabled(), _modes()
    level, hook = _torch.functorch_level() or 0, _torch.saved_tensor_hook()

    def restore(error: BaseException) -> None:
        # A block that is still open would close when its frame is freed, and that could be late.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in ("nestvmap", "torch", "contextlib"):
                try:
                    frame.clear()
                except RuntimeError:  # it is running
                    continue
        while _modes() > modes:
            _torch.pop_mode()
        while (_torch.functorch_level() or 0) > level:
            _pop_level()
        while _torch.saved_tensor_hook() not in (hook, None):
            _pop_hooks()
        torch.set_grad_enabled(grad_mode)

    return restore
