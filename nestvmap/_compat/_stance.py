"""How a call of a compiled function is kept from Dynamo, and handed to other code."""

from __future__ import annotations

import ctypes
import enum
import importlib
import sys
from collections.abc import Callable
from typing import Any

from nestvmap._compat._registry import Feature, private
from nestvmap._compat._torch import set_eval_frame

# What a compiled function asks before each call, and the module whose import defines it.
DYNAMO = "torch._dynamo.eval_frame"
STANCE = f"{DYNAMO}._callback_from_stance"
# The code that `torch.compile` puts around a function, and its attribute for that function.
WRAPPER, WRAPPED = "compile_wrapper", "_torchdynamo_orig_callable"
# `torch.compile` makes one of these just before it needs Dynamo.
COMPILERS = "torch._TorchCompileWrapper.__init__", "torch._TorchCompileInductorWrapper.__init__"
# Torch compiles these itself, to see into the functions that they are given.
_OWN_COMPILES = "torch._higher_order_ops", "torch.nn.attention"


class Stance(enum.Enum):
    LENIENT = "compile as usual, but not where `fullgraph` could raise"
    DIVERT = "call `part(function, callback, args, kwargs)`, with Dynamo off"


def settle(always: bool) -> None:
    """Have Dynamo patch `nn.Module` now, or a pass would take that for the function's doing.

    It does so at the first call of a compiled function. Unless `always`, there has to be one.
    """
    if always or private(f"{DYNAMO}.cached_backends", Feature.NONE, ()):
        private(f"{DYNAMO}.install_generation_tagging_init", Feature.NONE, tuple)()


def diverting(stance: Callable[[], Stance | None], part: Callable[..., Any], stock: Any) -> Any:
    """A `STANCE` that does what `stance()` says, and with None what torch does."""
    count_frames = getattr(
        importlib.import_module(DYNAMO), "set_fullgraph_compiled_frame_count", None
    )
    private(f"{DYNAMO}.skip_code", Feature.NONE, id)(_Detour.__call__.__code__)

    def callback_from_stance(callback: Any) -> Any:
        if callback is None or (now := stance()) is None:
            return stock(callback)
        frame = sys._getframe(1)
        names = frame.f_locals
        if now is Stance.LENIENT and not getattr(names.get("self"), "fullgraph", True):
            return stock(callback)
        if count_frames is not None:
            count_frames(-1)  # or `fullgraph` would complain that nothing was compiled
        function = names.get("fn") if frame.f_code.co_name == WRAPPER else None
        function = function.function if type(function) is _Detour else function
        own = (getattr(function, "__module__", None) or "").startswith(_OWN_COMPILES)
        if now is Stance.DIVERT and function and not own and (callback := stock(callback)):
            _assign(frame, names, _Detour(function, callback, part))
        return None

    return callback_from_stance


class _Detour:
    """Torch has no hook for this, so it takes the function's place in the wrapper for one call.

    Another thread may call the same wrapper meanwhile, and then passes through.
    """

    def __init__(self, function: Any, callback: Any, part: Callable[..., Any]) -> None:
        self.function, self.callback, self.part = function, callback, part

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        dynamo = set_eval_frame(None)
        _assign(sys._getframe(1), sys._getframe(1).f_locals, self.function)
        set_eval_frame(dynamo)
        if dynamo is None:
            return self.part(self.function, self.callback, args, kwargs)
        return self.function(*args, **kwargs)


def _assign(frame: Any, names: Any, function: Any) -> None:
    names["fn"] = function
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
