"""The hooks into torch, which `docs/torch.md` lists.

Importing nestvmap patches nothing. The hooks go in once, on first use, and stay: adding and
removing them per call would not be safe across threads. They pass straight through unless this
thread is inside a vmap call or `install` applies.
"""

from __future__ import annotations

import importlib
import inspect
import sys
import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from nestvmap._compat import _stance, _torch
from nestvmap._compat._registry import Feature, patch, why_lost
from nestvmap._compat._stance import Stance
from nestvmap.batching.state import PAUSED, THREAD
from nestvmap.control import applying, autograd, batch_norm, checkpoints, transforms  # noqa: F401
from nestvmap.control.dense_vmap import DenseVmap
from nestvmap.errors import NestvmapError
from nestvmap.interpreter.guard import Guard
from nestvmap.interpreter.run import running
from nestvmap.kernels import backend


class _Shared:
    part: Callable[..., Any]  # runs a compiled function for a pass; `transform` sets it

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.added = self.dynamo_added = False
        self.tracer: Any = None  # set only while Dynamo traces a call
        self.loop_only: str | None = None  # why no call can be batched on this torch, if so
        self._take_over: Any = None

    @property
    def take_over(self) -> Any:
        """Set by `install`: gives our vmap where torch's will not do."""
        return self._take_over

    @take_over.setter
    def take_over(self, function: Any) -> None:
        add()
        if reason := why_lost(Feature.INSTALL):
            raise NestvmapError(reason)
        self._take_over = function


SHARED = _Shared()


def add() -> None:
    """Put the hooks in, if they are not there yet."""
    if SHARED.added and (SHARED.dynamo_added or _stance.DYNAMO not in sys.modules):
        return
    with SHARED.lock:
        for path, name, batched in (
            (_torch.GRAD, "grad", transforms.grad_and_value),
            (_torch.VJP, "vjp", transforms.vjp),
            (_torch.JVP, "jvp", transforms.jvp),
        ):
            purpose = f"`torch.func.{name}` inside the function gives one result per example"
            patch(path, purpose, partial(_per_example, batched=batched), Feature.TRANSFORMS)
        purpose = "`install` works, and a dense vmap inside the function runs batched"
        patch(_torch.VMAP, purpose, _ragged_aware, Feature.INSTALL)
        purpose = "An `autograd.Function` inside the function leaves the rest batched"
        patch("torch.autograd.Function.apply", purpose, _Apply, Feature.TRANSFORMS)
        purpose = "So does one that is called through a name that was bound to `apply` earlier"
        patch(_torch.FUNCTION_NODE, purpose, _diverting, Feature.TRANSFORMS)
        purpose = "A module's backward hooks leave the rest batched"
        patch("torch.utils.hooks.BackwardHook.__new__", purpose, _module_hooks, Feature.TRANSFORMS)
        patch(_torch.CHECKPOINT, "Checkpointing runs batched", _recomputing, Feature.TRANSFORMS)
        backend.follow_checkpoints()
        purpose = "The next patch goes in if the function is the first to load Dynamo"
        for path in _stance.COMPILERS:
            patch(path, purpose, _then_add, Feature.BATCHING)
        if has_dynamo := _stance.DYNAMO in sys.modules:  # importing it here would take a second
            divert = partial(_stance.diverting, _current_stance, _compiled)
            purpose = "A compiled function inside the function runs compiled, on the whole batch"
            patch(_stance.STANCE, purpose, divert, Feature.BATCHING)
            _stance.settle(always=False)
        SHARED.loop_only = why_lost(Feature.BATCHING)
        SHARED.added, SHARED.dynamo_added = True, has_dynamo


def refusing_batches(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, but a pass ends at once with `SHARED.loop_only`, so that the loop runs."""

    def refusing(*args: Any, **kwargs: Any) -> Any:
        if THREAD.run is not None:
            raise NestvmapError(SHARED.loop_only)
        return f(*args, **kwargs)

    return refusing


class _Apply:
    """Outside a pass `apply` is the very object that it was, which Dynamo relies on."""

    def __init__(self, stock: Any) -> None:
        self.descriptor = inspect.getattr_static(torch.autograd.Function, "apply")
        self.__name__ = "apply"  # which Dynamo reads for a name that was bound to it

    def __get__(self, instance: Any, cls: Any) -> Any:
        stock = self.descriptor.__get__(instance, cls)
        return stock if running() is None else partial(applying.call, cls, stock)


def _diverting(stock: Callable[..., None]) -> Callable[..., None]:
    def __init__(node: Any) -> None:
        if running() is not None and issubclass(_torch.function_of(node), torch.autograd.Function):
            applying.divert(node)

    return __init__


def _module_hooks(stock: Any) -> Callable[..., Any]:
    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        return stock(cls) if (run := running()) is None else autograd.ModuleHooks(run, *args)

    return __new__


def _recomputing(stock: Callable[..., None]) -> Callable[..., None]:
    def __init__(frame: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        if (run := running()) is not None:
            recompute = checkpoints.recomputing(run, recompute)
        if THREAD.call is not None:  # a compiled function must save the same tensors again
            recompute = partial(_under, _current_stance(), recompute)
        stock(frame, recompute, *args, **kwargs)

    return __init__


class _Repeating(threading.local):
    stance: Stance | None = None  # of the checkpoint that this thread is recomputing


_REPEATING = _Repeating()


def _under(stance: Stance | None, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    before, _REPEATING.stance = _REPEATING.stance, stance
    try:
        return function(*args, **kwargs)
    finally:
        _REPEATING.stance = before


def _current_stance() -> Stance | None:
    """What a compiled function does here. Dynamo must not meet a pass's mode, or the guard."""
    if THREAD.call is None:
        return _REPEATING.stance
    watched = THREAD.run is not None or Guard in map(type, _torch.function_modes())
    return Stance.DIVERT if watched else _REPEATING.stance or Stance.LENIENT


def _compiled(function: Any, callback: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (run := running()) is None:
        return function(*args, **kwargs)
    return SHARED.part(run, function, callback, args, kwargs)


def _then_add(stock: Callable[..., None]) -> Callable[..., None]:
    @wraps(stock)
    def then_add(*args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        importlib.import_module(_stance.DYNAMO)
        _stance.settle(always=True)
        add()

    return then_add


def _scope() -> Any:
    """The pass or tracer, if the user's function is what is running."""
    if torch.compiler.is_dynamo_compiling():
        tracer = SHARED.tracer
        return None if tracer is None or tracer.phase is PAUSED else tracer
    run = THREAD.run
    return None if run is None or run.depth or run.phase is PAUSED or run.plain else run


def _per_example(stock: Callable[..., Any], batched: Callable[..., Any]) -> Callable[..., Any]:
    def transform(*args: Any, **kwargs: Any) -> Any:
        scope = _scope()
        return stock(*args, **kwargs) if scope is None else batched(scope, stock, *args, **kwargs)

    return transform


def _ragged_aware(stock: Callable[..., Any]) -> Callable[..., Any]:
    def vmap_impl(
        func: Any, in_dims: Any, out_dims: Any, randomness: str, chunk_size: Any, /,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        if SHARED.take_over is not None:
            batched = SHARED.take_over(func, in_dims, out_dims, randomness, chunk_size, args)
            if batched is not None:
                return batched(*args, **kwargs)
        scope = _scope()
        if torch.compiler.is_dynamo_compiling():
            if scope is not None and any(map(scope.varies, _torch.pytree.tree_leaves(args))):
                scope.apply(transforms.unbatched, "a dense vmap")
        elif scope is not None:
            out = DenseVmap(scope, func, in_dims, out_dims, randomness).result(args, kwargs)
            if out is not NotImplemented:
                return out
        return stock(func, in_dims, out_dims, randomness, chunk_size, *args, **kwargs)

    return vmap_impl
