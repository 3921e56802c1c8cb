"""The ways by which a call of an `autograd.Function` reaches its pass.

`Gelu.apply(x)` looks up `apply`, which is patched. After `gelu = Gelu.apply`, `gelu(x)` goes
straight into torch's C++, and the first Python that runs is the constructor of its node. From there
the one look-up of `forward` that follows is diverted.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from nestvmap._compat import _torch
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Rerun
from nestvmap.batching.tensor import BatchedNested
from nestvmap.control import checkpoints, functions
from nestvmap.interpreter.run import REWRITES, running


def call(cls: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`cls.apply(*args, **kwargs)`, where `stock` is torch's own."""
    if (run := running()) is None:
        return stock(*args, **kwargs)
    if cls is CheckpointFunction:
        return checkpoints.reentrant(*args)
    if cls.__module__ == CheckpointFunction.__module__:  # it only keeps a checkpoint's arguments
        with run.pause():
            # Older releases read the result's node, which on a tensor would end the batch.
            return SimpleNamespace(result=(out := stock(*args, **kwargs)), grad_fn=out.grad_fn)
    return functions.apply(run, cls, stock, args, kwargs)


def _apply_of(cls: Any) -> Any:
    """The patched `apply`. One that the class itself defines has run already."""
    return vars(torch.autograd.Function)["apply"].__get__(None, cls)


def divert(node: Any) -> None:
    """Torch has made this node, and is about to call its Function's `forward` on the batch."""
    cls, run, grad_mode = _torch.function_of(node), running(), torch.is_grad_enabled()
    separate = functions.sets_up_separately(cls)

    def forward(*args: Any, **kwargs: Any) -> Any:
        with _torch.outside_forward(grad_mode):
            out = _apply_of(cls)(*args[0 if separate else 1 :], **kwargs)
        results = [y for y in (out if isinstance(out, tuple) else (out,)) if isinstance(y, Tensor)]
        with _torch.no_torch_function():
            # Torch goes on to replace the history of a plain result. A wrapper's is in its buffer.
            if any(type(y) is not BatchedNested and y.requires_grad for y in results):
                run.spoil(Rerun(LoopOnly.OWN_BACKWARD, f"{cls.__name__}.apply"))
        node.mark_non_differentiable(*results)
        if separate:
            _Diversion.add(cls, "setup_context", lambda *args, **kwargs: None)
        return out

    _Diversion.add(cls, "forward", forward)


class _Diversion:
    """Stands in a class for one of its methods, until each thread that is waiting has looked."""

    lock = threading.RLock()

    def __init__(self, cls: type, name: str) -> None:
        self.cls, self.name, self.inherited = cls, name, name not in vars(cls)
        self.stock = inspect.getattr_static(cls, name)
        self.waiting: dict[int, Callable[..., Any]] = {}

    @staticmethod
    def add(cls: type, name: str, method: Callable[..., Any]) -> None:
        with _Diversion.lock:
            if type(vars(cls).get(name)) is not _Diversion:
                setattr(cls, name, _Diversion(cls, name))
            vars(cls)[name].waiting[threading.get_ident()] = method

    def __get__(self, instance: Any, cls: type) -> Any:
        with self.lock:
            if (method := self.waiting.pop(threading.get_ident(), None)) and not self.waiting:
                setattr(self.cls, self.name, self.stock)
                if self.inherited:
                    delattr(self.cls, self.name)
        bind = getattr(self.stock, "__get__", lambda *_: self.stock)
        return method or bind(instance, cls)


# Within a torch.func transform, `apply` hands the call to this op.
REWRITES[_torch.function_call] = lambda run, cls, *args, **kwargs: _apply_of(cls)(*args, **kwargs)
